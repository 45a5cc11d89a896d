// The native base of coterie.Group: a Communicator, and the Python object that has the words for
// its errors. Its methods are called with the GIL.
#pragma once

#include "communicator/communicator.hpp"
#include "python/interpreter.hpp"

namespace coterie {

class Operands;

struct BoundPlanner {
  std::shared_ptr<const Planner> planner;
};

class Group {
 public:
  explicit Group(std::shared_ptr<Communicator> made) : core(std::move(made)) {}
  ~Group();

  // `self` is the Python object. Raises if the group is closed or inherited.
  void check_open(nb::handle self) const {
    if (core->is_closed()) [[unlikely]]
      raise_closed(self);
  }
  // Raises a failure, if there is one.
  void raise_for(nb::handle self, const SharedFailure& failure) const;
  // For a catch block: throws on, with the core's refusals in Python's words.
  [[noreturn]] void rethrow(nb::handle self) const;

  // Drives a task to its end. Returns false after `patience`, and throws for a signal.
  bool await(nb::handle self, Task& task, Nanos patience);
  // For each tick of a wait: logs in due time whom the task waits for. False if it has no deadline.
  bool warn(nb::handle self, const Task& task, WaitWarning& warning, Nanos waited);
  Undelivered close(const std::string& error);

  const std::shared_ptr<World>& world() const { return core->world(); }
  Membership& membership() const { return core->membership(); }
  const std::shared_ptr<Membership>& shared_membership() const { return core->shared_membership(); }

  const std::shared_ptr<Communicator> core;
  // Collectives whose `await` was cancelled, and whose results nobody has asked for since.
  int unclaimed = 0;

 private:
  [[noreturn]] void raise_closed(nb::handle self) const;
};

// A thread of Python's that waits. If it breaks off for a signal, that one's error is set.
class PythonCaller : public Caller {
 public:
  void step_aside() override { gil_.drop(); }
  bool check(Nanos waited) override;
  void resume() final { gil_.take(); }
  bool may_go_on() final;

 private:
  Gil gil_;
};

// The same, for one task.
class Waiter final : public PythonCaller {
 public:
  // `unheld` are held before the first time that other Python code can run.
  Waiter(Group& group, nb::handle self, const Task& task, Operands* unheld, Nanos patience = kNever)
      : group_(group), self_(self), task_(task), unheld_(unheld), patience_(patience) {}

  void step_aside() override;
  bool check(Nanos waited) override;

 private:
  Group& group_;
  const nb::handle self_;
  const Task& task_;
  Operands* unheld_;
  const Nanos patience_;
  WaitWarning warning_;
};

namespace journal {
// Names a new group, which has its heading, in the trace and in answers to inquiries.
void enrol(const std::shared_ptr<Membership>& group,
           std::shared_ptr<const std::string> description);
}  // namespace journal

// Each as (rank, cause, text).
nb::list to_python(const std::vector<Blame>& blames);
void set_in_python(const BadArgument& error);
[[noreturn]] inline void throw_in_python(const BadArgument& error) {
  set_in_python(error);
  throw nb::python_error();
}

}  // namespace coterie
