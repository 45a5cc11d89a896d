// coterie._native.rma. Its stub says what each name is for.
#include "python/rma.hpp"

#include "python/submodules.hpp"

namespace coterie::rma {
namespace {

void bind_calls(nb::module_& module) {
  nb::class_<HeldCall>(module, "Call")
      .def("__init__",
           [](HeldCall* self, Self group) {
             group.p->check_open(group.h);
             new (self) HeldCall(group, nullptr, {});
           })
      .def("done", [](HeldCall& self) { return self.thing->is_done() || self.is_inherited(); })
      .def("cancelled",
           [](HeldCall& self) { return self.thing->is_done() && self.thing->cancelled; })
      .def("cancel",
           [](HeldCall& self) {
             if (!self.thing || self.is_inherited()) return false;
             static_cast<Endpoint&>(*self.thing->engine).abandon(*self.thing, "");
             stir(*self.world);
             return self.thing->is_done() && self.thing->cancelled;
           })
      .def("interrupt",
           [](HeldCall& self) {
             if (self.thing && !self.is_inherited()) end(*self.world, *self.thing);
           })
      .def("take_back",
           [](HeldCall& self) {
             if (!self.thing || self.is_inherited() || !self.thing->is_done()) return false;
             static_cast<Endpoint&>(*self.thing->engine).take_back(*self.thing);
             stir(*self.world);
             return self.thing->cancelled;
           })
      .def("succeeded",
           [](HeldCall& self) {
             const Call* const call = self.thing.get();
             return call && call->is_done() && !call->failure && !call->cancelled;
           })
      .def("let_go",
           [](HeldCall& self) {
             if (self.thing->is_done()) self.kept.reset();
           })
      .def("wait",
           [](HeldCall& self, Self group, nb::handle timeout) {
             if (!self.thing || self.is_inherited()) return true;
             return group.p->await(group.h, *self.thing, parse_timeout(timeout.ptr()));
           })
      .def("warn",
           [](HeldCall& self, Self group, WaitWarning& warning, nb::handle waited) {
             return group.p->warn(group.h, *self.thing, warning, parse_timeout(waited.ptr()));
           })
      .def("complete", [](HeldCall& self, Self group) {
        if (self.is_inherited()) group.p->check_open(group.h);
        complete(self, group);
      });
}

HeldPublication make_publication(Self group, std::string name, std::vector<nb::object> parts,
                                 std::optional<std::vector<int>> readers, bool copy) {
  rma_engine_of(group);
  auto publication = std::make_shared<Publication>();
  publication->membership = group.p->shared_membership();
  publication->name = std::move(name);
  HeldPublication held(group, nullptr, copy ? nb::object() : keeping(nb::cast(parts)));
  publication->for_anyone = !readers;
  for (const int member : readers.value_or(std::vector<int>())) {
    publication->missing.insert(publication->membership->ranks.at(member));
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
  held.thing = publication;
  return held;
}

bool offer(HeldPublication& self, Self group) {
  const bool is_new = rma_engine_of(group).target->publish(self.thing);
  stir(*self.world);
  return is_new;
}

// One that has ended no longer reads its arrays.
bool is_live(HeldPublication& self) {
  if (self.thing->state == Publication::State::kLive) return true;
  return self.kept.reset(), false;
}

void fetch(HeldCall& held, Self group,
           std::vector<std::tuple<int, std::string, std::string>> wanted, std::string text,
           nb::handle timeout, bool async) {
  RmaEngine& rma_engine = rma_engine_of(group);
  const int first = wanted.empty() ? -1 : std::get<0>(wanted[0]);
  const auto call =
      make_call<Fetch>(group, rma_engine.origin, std::move(text), first, timeout, async);
  for (auto& [member, name, words] : wanted) {
    call->items.push_back({call->membership->ranks.at(member), std::move(name), std::move(words)});
  }
  call->awaits_confirmation = !async;
  held.thing = call;
  rma_engine.origin->submit(call);
  if (async) group.p->core->hurry(*call);
}

void confirm(HeldCall& held) {
  if (!held.thing->is_done()) throw std::logic_error("the values are not there");
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
  held.world->rma_engine().origin->confirm(dynamic_cast<Fetch&>(*held.thing));
  stir(*held.world);
}

nb::object values_of(HeldCall& held) {
  if (!held.thing->is_done()) throw std::logic_error("the values are not there");
  if (held.kept) return held.kept;
  nb::list values;
  for (Fetch::Item& item : dynamic_cast<Fetch&>(*held.thing).items) {
    nb::list parts;
    for (Bytes& part : std::exchange(item.parts, {})) {
      parts.append(
          byte_array(part.data.release(), part.size, [](void* own) noexcept { os::Free()(own); }));
    }
    values.append(parts);
  }
  return held.kept = values;
}

void bind_values(nb::module_& module) {
  nb::class_<HeldPublication>(module, "Publication")
      .def("offer", offer)
      .def("is_live", is_live)
      .def("withdraw",
           [](HeldPublication& self) {
             if (!self.is_inherited()) end(*self.world, *self.thing), self.kept.reset();
           })
      .def(
          "wait",
          [](HeldPublication& self, Self group, std::string text, nb::handle timeout) {
            RmaEngine& rma_engine = rma_engine_of(group);
            const auto watch =
                make_call<Watch>(group, rma_engine.target, std::move(text), -1, timeout, false);
            watch->publication = self.thing;
            HeldCall held(group, watch, {});
            rma_engine.target->watch(watch);
            complete(held, group);
          },
          nb::arg(), nb::arg(), nb::arg().none());
  module.def("make_publication", make_publication, nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
  module.def("fetch", fetch, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
  module.def("values_of", values_of);
  module.def("confirm", confirm);
}

const Submodule submodule{"rma", [](nb::module_& module) {
                            bind_calls(module);
                            bind_values(module);
                            bind_windows(module);
                            bind_window_methods(module);
                          }};

}  // namespace
}  // namespace coterie::rma
