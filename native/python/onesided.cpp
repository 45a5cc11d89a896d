// coterie._native.onesided. Its stub says what each name is for.
#include "python/onesided.hpp"

#include "python/submodules.hpp"

namespace coterie::onesided {
namespace {

void bind_calls(nb::module_& module) {
  nb::class_<HeldCall>(module, "Call")
      .def("done", [](HeldCall& self) { return self.thing->is_done() || self.is_inherited(); })
      .def("cancelled",
           [](HeldCall& self) { return self.thing->is_done() && self.thing->cancelled; })
      .def("cancel",
           [](HeldCall& self) {
             if (self.is_inherited()) return false;
             static_cast<Station&>(*self.thing->engine).abandon(*self.thing, "");
             stir(*self.world);
             return self.thing->is_done() && self.thing->cancelled;
           })
      .def("wait",
           [](HeldCall& self, Self group, nb::handle timeout) {
             return group.p->await(group.h, *self.thing, parse_timeout(timeout.ptr()));
           })
      .def("warn",
           [](HeldCall& self, Self group, Vigil& vigil, nb::handle waited) {
             return group.p->warn(group.h, *self.thing, vigil, parse_timeout(waited.ptr()));
           })
      .def("complete", [](HeldCall& self, Self group) {
        if (self.is_inherited()) group.p->check_open(group.h);
        complete(self, group);
      });
}

HeldPublication publish(Self group, std::string name, std::vector<nb::object> parts,
                        std::optional<std::vector<int>> readers, bool copy) {
  Agency& agency = agency_of(group);
  auto publication = std::make_shared<Publication>();
  publication->roster = group.p->shared_roster();
  publication->name = std::move(name);
  HeldPublication held(group, nullptr, copy ? nb::object() : nb::cast(parts));
  publication->for_anyone = !readers;
  for (const int member : readers.value_or(std::vector<int>())) {
    publication->missing.insert(publication->roster->ranks.at(member));
  }
  for (const nb::object& part : parts) publication->parts.push_back(bytes_of(part));
  if (parts.empty()) throw std::logic_error("a value has no parts");
  Gil gil;
  for (std::span<const std::byte>& part : publication->parts) {
    if (!copy) break;
    if (part.size() >= kLargeCall) gil.drop();
    std::byte* const own = publication->snapshot.emplace_back(os::allocate(part.size())).get();
    copy_bytes(own, part.data(), part.size());
    part = {own, part.size()};
  }
  gil.take();
  group.p->check_open(group.h);
  const bool is_new = agency.target->publish(publication);
  stir(*held.world);
  if (!is_new) throw nb::key_error("the name is live");
  held.thing = publication;
  return held;
}

HeldCall fetch(Self group, std::vector<std::tuple<int, std::string, std::string>> wanted,
               std::string text, nb::handle timeout, bool async) {
  Agency& agency = agency_of(group);
  const int first = wanted.empty() ? -1 : std::get<0>(wanted[0]);
  const auto call = make_call<Fetch>(group, agency.origin, std::move(text), first, timeout, async);
  for (auto& [member, name, words] : wanted) {
    call->items.push_back({call->roster->ranks.at(member), std::move(name), std::move(words)});
  }
  HeldCall held(group, call, {});
  agency.origin->submit(call);
  if (async) group.p->hand_over(*held.world, *call);
  return held;
}

nb::list take_values(HeldCall& held) {
  if (!held.thing->is_done()) throw std::logic_error("the values are not there");
  nb::list values;
  for (Fetch::Item& item : dynamic_cast<Fetch&>(*held.thing).items) {
    nb::list parts;
    for (Bytes& part : std::exchange(item.parts, {})) {
      parts.append(
          byte_array(part.data.release(), part.size, [](void* own) noexcept { os::Free()(own); }));
    }
    values.append(parts);
  }
  return values;
}

void bind_values(nb::module_& module) {
  nb::class_<HeldPublication>(module, "Publication")
      .def("is_live",
           [](HeldPublication& self) { return self.thing->state == Publication::State::kLive; })
      .def("withdraw",
           [](HeldPublication& self) {
             if (!self.is_inherited()) end(*self.world, *self.thing);
           })
      .def(
          "wait",
          [](HeldPublication& self, Self group, std::string text, nb::handle timeout) {
            Agency& agency = agency_of(group);
            const auto watch =
                make_call<Watch>(group, agency.target, std::move(text), -1, timeout, false);
            watch->publication = self.thing;
            HeldCall held(group, watch, {});
            agency.target->watch(watch);
            complete(held, group);
          },
          nb::arg(), nb::arg(), nb::arg().none());
  module.def("publish", publish, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("fetch", fetch, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("take_values", take_values);
}

const Submodule submodule{"onesided", [](nb::module_& module) {
                            bind_calls(module);
                            bind_values(module);
                            bind_windows(module);
                          }};

}  // namespace
}  // namespace coterie::onesided
