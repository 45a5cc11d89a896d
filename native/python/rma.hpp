// What the bindings of one-sided calls share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/arguments.hpp"
#include "python/arrays.hpp"
#include "python/group.hpp"
#include "python/holds.hpp"

namespace coterie::rma {

using Self = nb::pointer_and_handle<Group>;

// Leaves to the service thread whatever either end still has to do. It need not hurry for an end
// that the caller goes on to drive.
inline void hand_over(World& world, const Engine* driven = nullptr) {
  const auto& origin = world.rma_engine().origin;
  const auto& target = world.rma_engine().target;
  if (!origin->is_idle()) world.engage(origin, origin.get() != driven);
  if (!target->is_idle()) world.engage(target, target.get() != driven && target->is_urgent());
}

// After each of these, the world no longer uses the object's memory.
inline void end(World& world, Operation& call) {
  const bool is_fetch = typeid(call) == typeid(Fetch);
  if (call.is_done() && !is_fetch) return;
  Endpoint& endpoint = static_cast<Endpoint&>(*call.engine);
  endpoint.abandon(call, "it was interrupted");
  if (is_fetch) endpoint.undo(call);  // unless it has been confirmed
  hand_over(world);
}
inline void end(World& world, Window& window) { world.rma_engine().close(window); }
inline void end(World& world, Publication& publication) {
  if (publication.state != Publication::State::kLive) return;
  world.rma_engine().target->withdraw(publication);
  hand_over(world);
}

// Python's handle to a native object, which may use the arrays in `kept` until it is ended.
template <class Object>
struct Handle {
  Handle(Self group, std::shared_ptr<Object> made, nb::object memory)
      : world(group.p->world()), object(std::move(made)), kept(std::move(memory)) {}
  Handle(Handle&&) = default;
  ~Handle() {
    if (!object) return;
    if (is_inherited()) {
      new auto(std::move(world));  // their locks may be held, by threads that this process lacks
      new auto(std::move(object));
    } else {
      end(*world, *object);
    }
  }
  bool is_inherited() const { return born != os::fork_count; }

  const unsigned born = os::fork_count;
  std::shared_ptr<World> world;
  std::shared_ptr<Object> object;
  nb::object kept;
};

// An array, and what keeps its memory from being freed.
inline nb::object keep_alive(nb::handle array) { return nb::make_tuple(array, hold_memory(array)); }

using OperationHandle = Handle<Operation>;
using PublicationHandle = Handle<Publication>;

struct WindowHandle : Handle<Window> {
  const DType* dtype;
  std::vector<bool> writable;  // by member
};

inline Nanos timeout_of(Self group, nb::handle seconds) {
  return seconds.is_none() ? group.p->core->timeout : parse_timeout(seconds.ptr());
}

// Counts a call, and enters it in the journal.
inline void register_call(Operation& call, std::shared_ptr<Engine> engine, Nanos timeout,
                          bool async) {
  call.timeout = timeout, call.engine = std::move(engine);
  std::lock_guard lock(journal::calls.lock);
  call.membership->record(call, !async);
}

template <class Made>
std::shared_ptr<Made> make_call(Self group, std::shared_ptr<Engine> engine, std::string text,
                                int member, nb::handle timeout, bool async) {
  auto call = std::make_shared<Made>(group.p->shared_membership(), std::move(text), member);
  return register_call(*call, std::move(engine), timeout_of(group, timeout), async), call;
}

inline RmaEngine& rma_engine_of(Self group) {
  group.p->check_open(group.h);
  return group.p->world()->rma_engine();
}

// Waits for the call's end, and raises its error.
void complete(OperationHandle& handle, Self group);

// Submits a transfer that has its batch and its size. `kept` keeps the batch's arrays.
OperationHandle start(WindowHandle& window, Self group, const std::shared_ptr<Transfer>& transfer,
                      Nanos timeout, bool async, nb::object kept);
// Fails this rank's pending and later transfers to `member`, since the call `text` was interrupted.
void give_up(WindowHandle& window, int member, const std::string& text);

void bind_windows(nb::module_& module);
void bind_window_methods(nb::module_& module);

}  // namespace coterie::rma
