// coterie._native.rma. Its stub says what each name is for.
#include "python/rma.hpp"

#include "python/operands.hpp"
#include "python/submodules.hpp"

namespace coterie::rma {
namespace {

// Drives both ends for as long as a caller may spin. Ranks that wait for each other then serve each
// other, and no service thread is woken.
void spin(World& world, Operation& call) {
  Origin& origin = *world.rma_engine().origin;
  rma::Target& target = *world.rma_engine().target;
  Gil gil;
  const Nanos start = os::now();
  Nanos waited = 0;
  {
    struct Driving {
      Engine& engine;
      explicit Driving(Engine& driven) : engine(driven) { ++engine.drivers; }
      ~Driving() { --engine.drivers; }
    } const both[] = {Driving(origin), Driving(target)};
    for (;;) {
      if (!origin.is_idle()) origin.advance();
      target.advance();
      if (call.is_done() || (waited = os::now() - start) >= world.patience().spin) break;
      // If it takes this long, a service thread has to answer, and may be waiting for this core.
      waited > Patience::kKeepInterpreter ? (gil.drop(), os::yield()) : os::relax();
    }
  }
  target.catch_up();
  hand_over(world, call.is_done() ? nullptr : call.engine.get());
  if (call.summary.peer >= 0) call.membership->waited[call.summary.peer] += waited;
  std::lock_guard lock(journal::calls.lock);
  call.membership->call_stats[static_cast<int>(call.summary.kind)].waited += waited;
}

void bind_calls(nb::module_& module) {
  nb::class_<OperationHandle>(module, "Operation")
      .def("__init__",
           [](OperationHandle* self, Self group) {
             group.p->check_open(group.h);
             new (self) OperationHandle(group, nullptr, {});
           })
      .def("done",
           [](OperationHandle& self) { return self.object->is_done() || self.is_inherited(); })
      .def("cancelled",
           [](OperationHandle& self) { return self.object->is_done() && self.object->cancelled; })
      .def("cancel",
           [](OperationHandle& self) {
             if (!self.object || self.is_inherited()) return false;
             static_cast<Endpoint&>(*self.object->engine).abandon(*self.object, "");
             hand_over(*self.world);
             return self.object->is_done() && self.object->cancelled;
           })
      .def("interrupt",
           [](OperationHandle& self) {
             if (self.object && !self.is_inherited()) end(*self.world, *self.object);
           })
      .def("undo",
           [](OperationHandle& self) {
             if (!self.object || self.is_inherited() || !self.object->is_done()) return false;
             static_cast<Endpoint&>(*self.object->engine).undo(*self.object);
             hand_over(*self.world);
             return self.object->cancelled;
           })
      .def("succeeded",
           [](OperationHandle& self) {
             const Operation* const call = self.object.get();
             return call && call->is_done() && !call->failure && !call->cancelled;
           })
      .def("release_arrays",
           [](OperationHandle& self) {
             if (self.object->is_done()) self.kept.reset();
           })
      .def("wait",
           [](OperationHandle& self, Self group, nb::handle timeout) {
             if (!self.object || self.is_inherited()) return true;
             return group.p->await(group.h, *self.object, parse_timeout(timeout.ptr()));
           })
      .def("warn",
           [](OperationHandle& self, Self group, WaitWarning& warning, nb::handle waited) {
             return group.p->warn(group.h, *self.object, warning, parse_timeout(waited.ptr()));
           })
      .def("complete", [](OperationHandle& self, Self group) {
        if (self.is_inherited()) group.p->check_open(group.h);
        complete(self, group);
      });
}

PublicationHandle make_publication(Self group, std::string name, std::vector<nb::object> parts,
                                   std::optional<std::vector<int>> readers, bool copy) {
  rma_engine_of(group);
  auto publication = std::make_shared<Publication>();
  publication->membership = group.p->shared_membership();
  publication->name = std::move(name);
  PublicationHandle handle(group, nullptr, copy ? nb::object() : keep_alive(nb::cast(parts)));
  publication->for_anyone = !readers;
  for (const int member : readers.value_or(std::vector<int>())) {
    publication->missing.insert(publication->membership->ranks.at(member));
  }
  for (const nb::object& part : parts) {
    publication->parts.push_back(
        PyBytes_CheckExact(part.ptr())
            ? std::as_bytes(std::span(PyBytes_AS_STRING(part.ptr()), PyBytes_GET_SIZE(part.ptr())))
            : bytes_of(part));
  }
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
  handle.object = publication;
  return handle;
}

bool offer(PublicationHandle& self, Self group) {
  rma::Target& target = *rma_engine_of(group).target;
  const bool is_new = target.publish(self.object);
  // Sending a small value to a reader that waits costs less than waking the service thread for it.
  const auto is_small = [](const auto& part) { return part.size() < kLargeCall; };
  if (std::ranges::all_of(self.object->parts, is_small)) target.catch_up();
  hand_over(*self.world);
  return is_new;
}

// One that has ended no longer reads its arrays.
bool is_live(PublicationHandle& self) {
  if (self.object->state == Publication::State::kLive) return true;
  return self.kept.reset(), false;
}

void fetch(OperationHandle& handle, Self group,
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
  handle.object = call;
  rma_engine.origin->submit(call);
  if (async) group.p->core->hurry(*call);
}

void confirm(OperationHandle& handle) {
  if (!handle.object->is_done()) throw std::logic_error("the values are not there");
  if (PyErr_CheckSignals() < 0) throw nb::python_error();
  handle.world->rma_engine().origin->confirm(dynamic_cast<Fetch&>(*handle.object));
  hand_over(*handle.world);
}

nb::object values_of(OperationHandle& handle) {
  if (!handle.object->is_done()) throw std::logic_error("the values are not there");
  if (handle.kept) return handle.kept;
  nb::list values;
  for (Fetch::Item& item : dynamic_cast<Fetch&>(*handle.object).items) {
    nb::list parts;
    for (Bytes& part : std::exchange(item.parts, {})) {
      parts.append(
          byte_array(part.data.release(), part.size, [](void* own) noexcept { os::Free()(own); }));
    }
    values.append(parts);
  }
  return handle.kept = values;
}

nb::object describe_plain(nb::handle value) {
  Operands operands;
  Array array;
  if (!PyArray_CheckExact(value.ptr()) || PyArray_TYPE(as_array(value)) == NPY_VOID ||
      PyDataType_REFCHK(PyArray_DESCR(as_array(value))) ||
      !operands.read(value.ptr(), array, {"value"}) || !PyArray_ISCARRAY_RO(as_array(value))) {
    return nb::none();
  }
  Descriptors described;
  descriptor::append(described, array);
  return nb::bytes(described.data(), described.size());
}

nb::object unpack_plain(const nb::bytes& described, nb::handle data) {
  const std::span<std::byte> bytes = bytes_of(data);
  nb::object value =
      unpack({described.c_str(), described.size()}, data, bytes.data(), bytes.size(), std::nullopt);
  return value ? value : nb::none();
}

void bind_values(nb::module_& module) {
  nb::class_<PublicationHandle>(module, "Publication")
      .def("offer", offer)
      .def("is_live", is_live)
      .def("withdraw",
           [](PublicationHandle& self) {
             if (!self.is_inherited()) end(*self.world, *self.object), self.kept.reset();
           })
      .def(
          "wait",
          [](PublicationHandle& self, Self group, std::string text, nb::handle timeout) {
            RmaEngine& rma_engine = rma_engine_of(group);
            const auto wait = make_call<TargetWait>(group, rma_engine.target, std::move(text), -1,
                                                    timeout, false);
            wait->publication = self.object;
            OperationHandle handle(group, wait, {});
            rma_engine.target->submit(wait);
            complete(handle, group);
          },
          nb::arg(), nb::arg(), nb::arg().none());
  module.def("make_publication", make_publication, nb::arg(), nb::arg(), nb::arg(),
             nb::arg().none(), nb::arg());
  module.def("fetch", fetch, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg());
  module.def("values_of", values_of);
  module.def("confirm", confirm);
  module.def("describe_plain", describe_plain, nb::arg().none());
  module.def("unpack_plain", unpack_plain);
}

const Submodule submodule{"rma", [](nb::module_& module) {
                            bind_calls(module);
                            bind_values(module);
                            bind_windows(module);
                            bind_window_methods(module);
                          }};

}  // namespace

void complete(OperationHandle& handle, Self group) {
  Operation& call = *handle.object;
  try {
    if (!call.is_done() && !call.is_large && call.mark.blocks) spin(*handle.world, call);
    if (!call.is_done()) group.p->await(group.h, call, kNever);
  } catch (const std::exception&) {
    end(*handle.world, call);
    throw;
  }
  group.p->raise_for(group.h, call.failure);
}

}  // namespace coterie::rma
