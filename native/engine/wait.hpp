// The one place where a caller waits: it spins, then yields, then sleeps.
#pragma once

#include "engine/task.hpp"
#include "transport/doorbell.hpp"

namespace coterie {

// The longest that any thread sleeps while a call is under way.
constexpr Nanos kTick = 50 * kMillisecond;

// The thread that waits, as the interpreter sees it.
class Caller {
 public:
  // Lets the interpreter's other threads run. Cheap to repeat.
  virtual void step_aside() = 0;
  // Runs signal handlers and the like, once a tick. Returns false to break off the wait.
  virtual bool check(Nanos waited) = 0;
  // Undoes `step_aside`, before a step that the interpreter must see happen at once.
  virtual void resume() {}
  // Resumes, and runs signal handlers now. Returns false if one has raised.
  virtual bool may_go_on() { return true; }

 protected:
  ~Caller() = default;
};

struct Patience {
  static constexpr Nanos kKeepInterpreter = 10 * kMicrosecond;
  // How long to spin, and then to yield, before sleeping.
  Nanos spin, yield;
};

template <class Driver>
[[gnu::noinline]] bool keep_waiting(Driver& driver, Task& task, const Doorbell& doorbell,
                                    Patience patience, Caller& caller) {
  const Nanos start = os::now();
  task.start_clock(start);
  Nanos now = start, idle_since = start, next_check = start + kTick;
  int awaited = -1;
  bool armed = false;
  std::uint32_t ticket = 0;
  for (;;) {
    const bool moved = driver.advance() == Progress::kMoved;
    if (moved || task.is_done()) {
      if (now > idle_since) driver.charge(awaited, now - idle_since);
      if (task.is_done()) return true;
      now = idle_since = os::now();
      armed = false;
    } else {
      now = os::now();
      awaited = driver.awaited();
    }

    if (!patience.spin || now - start > Patience::kKeepInterpreter) caller.step_aside();
    const bool ticked = now >= next_check;
    if (ticked || (now >= task.deadline && !armed)) driver.supervise(now);
    if (ticked) {
      if (!task.is_done() && !caller.check(now - start)) return false;
      next_check = now + kTick;
    }
    if (task.is_done() || moved) continue;

    if (now - idle_since < patience.spin) {
      os::relax();
    } else if (now - idle_since < patience.spin + patience.yield) {
      os::yield();
    } else if (!armed) {
      // Whatever happens from here on rings, and whatever happened before shows in the next poll.
      ticket = doorbell.arm(driver.bell);
      driver.arm();
      armed = true;
      os::yield();
    } else {
      const std::uint64_t moves = driver.moves;
      const Nanos next_look = driver.supervise(now);
      if (!task.is_done() && driver.moves == moves) {
        doorbell.sleep(ticket, driver.bell, std::min(next_look, next_check));
      }
      armed = false;
      now = os::now();
    }
  }
}

// Drives an engine until `task` is done, and returns true, or until the caller breaks off.
// `Driver` has an Engine's advance, arm, supervise and bell, and also `awaited()`, the member that
// it is stalled on, and `charge(member, time)`.
template <class Driver>
COTERIE_HOT inline bool wait(Driver& driver, Task& task, const Doorbell& doorbell,
                             Patience patience, Caller& caller) {
  // Most small calls end here, before the first look at the clock.
  driver.advance();
  return task.is_done() || keep_waiting(driver, task, doorbell, patience, caller);
}

}  // namespace coterie
