// What the bindings of one-sided calls share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/arrays.hpp"
#include "python/group.hpp"

namespace coterie::onesided {

using Self = nb::pointer_and_handle<Group>;

// Leaves to the service thread whatever either end still has to do.
inline void stir(World& world) {
  Agency& agency = world.agency();
  if (!agency.origin->is_idle()) world.engage(agency.origin);
  if (!agency.target->is_idle()) world.engage(agency.target);
}

// After each of these, the world no longer uses the thing's memory.
inline void end(World& world, Call& call) {
  if (call.is_done()) return;
  static_cast<Station&>(*call.engine).abandon(call, "it was interrupted");
  stir(world);
}
inline void end(World& world, Window& window) { world.agency().close(window); }
inline void end(World& world, Publication& publication) {
  if (publication.state != Publication::State::kLive) return;
  world.agency().target->withdraw(publication);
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
using HeldCall = Held<Call>;
using HeldWindow = Held<Window>;
using HeldPublication = Held<Publication>;

template <class Kind>
std::shared_ptr<Kind> make_call(Self group, std::shared_ptr<Engine> engine, std::string text,
                                int member, nb::handle timeout, bool async) {
  auto call = std::make_shared<Kind>(group.p->shared_roster(), std::move(text), member);
  call->timeout = timeout.is_none() ? group.p->timeout : parse_timeout(timeout.ptr());
  call->engine = std::move(engine);
  call->roster->record(*call, !async);
  return call;
}

inline Agency& agency_of(Self group) {
  group.p->check_open(group.h);
  return group.p->world()->agency();
}

inline void complete(HeldCall& held, Self group) {
  try {
    if (!held.thing->is_done()) group.p->await(group.h, *held.thing, kNever);
  } catch (const std::exception&) {
    end(*held.world, *held.thing);
    throw;
  }
  group.p->raise_for(group.h, held.thing->failure);
}

// A blocking call gives None, and any other what Python needs to see it to its end.
inline nb::object conclude(HeldCall held, Self group, bool async) {
  if (!async) return complete(held, group), nb::none();
  group.p->hand_over(*held.world, *held.thing);
  return nb::cast(std::move(held));
}

void bind_windows(nb::module_& module);

}  // namespace coterie::onesided
