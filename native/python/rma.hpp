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

// Leaves to the service thread whatever either end still has to do, except for an end that the
// caller goes on to drive.
inline void stir(World& world, const Engine* driven = nullptr) {
  const auto& origin = world.rma_engine().origin;
  const auto& target = world.rma_engine().target;
  if (origin.get() != driven && !origin->is_idle()) world.engage(origin);
  if (target.get() != driven && !target->is_idle()) world.engage(target, target->is_urgent());
}

// After each of these, the world no longer uses the thing's memory.
inline void end(World& world, Call& call) {
  const bool is_fetch = typeid(call) == typeid(Fetch);
  if (call.is_done() && !is_fetch) return;
  Endpoint& endpoint = static_cast<Endpoint&>(*call.engine);
  endpoint.abandon(call, "it was interrupted");
  if (is_fetch) endpoint.take_back(call);  // unless it has been confirmed
  stir(world);
}
inline void end(World& world, Window& window) { world.rma_engine().close(window); }
inline void end(World& world, Publication& publication) {
  if (publication.state != Publication::State::kLive) return;
  world.rma_engine().target->withdraw(publication);
  stir(world);
}

// Something in a world that may use Python's memory until it is ended.
template <class Thing>
struct Held {
  Held(Self group, std::shared_ptr<Thing> made, nb::object memory)
      : world(group.p->world()), thing(std::move(made)), kept(std::move(memory)) {}
  Held(Held&&) = default;
  ~Held() {
    if (!thing) return;
    if (is_inherited()) {
      new auto(std::move(world));  // their locks may be held, by threads that this process lacks
      new auto(std::move(thing));
    } else {
      end(*world, *thing);
    }
  }
  bool is_inherited() const { return born != os::fork_count; }

  const unsigned born = os::fork_count;
  std::shared_ptr<World> world;
  std::shared_ptr<Thing> thing;
  nb::object kept;
};

// For `kept`.
inline nb::object keeping(nb::handle array) { return nb::make_tuple(array, hold_memory(array)); }

using HeldCall = Held<Call>;
using HeldPublication = Held<Publication>;

struct HeldWindow : Held<Window> {
  const DType* dtype;
  std::vector<bool> writable;  // by member
};

inline Nanos timeout_of(Self group, nb::handle seconds) {
  return seconds.is_none() ? group.p->core->timeout : parse_timeout(seconds.ptr());
}

// Counts a call, and enters it in the journal.
inline void enrol(Call& call, std::shared_ptr<Engine> engine, Nanos timeout, bool async) {
  call.timeout = timeout, call.engine = std::move(engine);
  std::lock_guard lock(journal::calls.lock);
  call.membership->record(call, !async);
}

template <class Made>
std::shared_ptr<Made> make_call(Self group, std::shared_ptr<Engine> engine, std::string text,
                                int member, nb::handle timeout, bool async) {
  auto call = std::make_shared<Made>(group.p->shared_membership(), std::move(text), member);
  return enrol(*call, std::move(engine), timeout_of(group, timeout), async), call;
}

inline RmaEngine& rma_engine_of(Self group) {
  group.p->check_open(group.h);
  return group.p->world()->rma_engine();
}

// Waits for the call's end, and raises its error.
void complete(HeldCall& held, Self group);

// Submits a transfer that has its batch and its size. `kept` keeps the batch's arrays.
HeldCall start(HeldWindow& window, Self group, const std::shared_ptr<Transfer>& transfer,
               Nanos timeout, bool async, nb::object kept);
// Fails this rank's pending and later transfers to `member`, since the call `text` was interrupted.
void give_up(HeldWindow& window, int member, const std::string& text);

void bind_windows(nb::module_& module);
void bind_window_methods(nb::module_& module);

}  // namespace coterie::rma
