// coterie._native.rounds: a collective that Python makes in several rounds.
#include <nanobind/stl/string.h>

#include "python/pending.hpp"
#include "python/submodules.hpp"

namespace coterie {

// One call's place in its group's order. Its rounds share its number, signature, words and
// deadline, so to the other ranks, and in errors, they are that one call.
class Turn {
 public:
  Turn(nb::object owner, nb::object lead, std::uint64_t bytes, Nanos timeout, bool blocks)
      : owner_(std::move(owner)),
        lead_(std::move(lead)),
        group_(nb::cast<Group&>(owner_)),
        blocks_(blocks) {
    call_.lead = nb::cast<const PythonRecipe*>(lead_);
    group_.check_open(owner_);
    if (blocks && group_.blocked_) {
      group_.refuse(call_.recipe().text + ", refused as another thread was in a collective");
      const nb::object error = owner_.attr("_busy_error")();
      PyErr_SetObject(error.type().ptr(), error.ptr());
      throw nb::python_error();
    }
    call_.call = group_.collectives_->issue();
    call_.timeout = timeout;
    group_.membership().record(call_, blocks);
    call_.start_clock(os::now());
    group_.collectives_->hold(call_.call);
    if (blocks) group_.blocked_ = true;
    Membership::CallStats& stats = group_.membership().call_stats[call_.recipe().stats];
    ++stats.calls;
    stats.bytes += bytes;
  }
  // A signal's exception can come between any two lines of Python.
  ~Turn() { give_up(kInterrupted); }

  nb::object submit(nb::handle prepared) {
    Request request = Request::from_python(prepared);
    if (over_ || !request.first.native) throw std::logic_error("this is not a round of a call");
    const auto task = std::make_shared<Task>();
    request.hold();
    request.bind(*task);
    task->lead = call_.lead;
    task->call = call_.call;
    task->mark.blocks = blocks_;
    task->timeout = call_.timeout;
    task->deadline = call_.deadline;
    group_.check_open(owner_);
    Pending pending{owner_, std::move(request), task};
    pending.recipe = lead_;
    round_ = nb::cast(std::move(pending));
    group_.collectives_->submit_round(task);
    if (!blocks_) group_.hand_over(*group_.world(), *task);
    return round_;
  }

  void end() { let_go(true); }

  void give_up(const std::string& why) {
    if (!over_ && is_usable()) group_.collectives_->abandon(call_, why);
    let_go(false);
  }

 private:
  bool is_usable() const { return !group_.is_closed() && !group_.is_inherited(); }

  void let_go(bool completed) {
    if (std::exchange(over_, true)) return;
    call_.mark.close(completed ? journal::State::kDone : journal::State::kFailed);
    if (blocks_) group_.blocked_ = false;
    if (is_usable()) {
      group_.collectives_->let_go(call_.call, completed);
      group_.hand_over(*group_.world(), call_);
    }
    round_.reset();
  }

  const nb::object owner_, lead_;
  Group& group_;
  const bool blocks_;
  Task call_;         // never run
  nb::object round_;  // the latest, whose arrays must last until it is done or given up
  bool over_ = false;
};

namespace {

const Submodule rounds("rounds", [](nb::module_& module) {
  nb::class_<Turn>(module, "Turn")
      .def(nb::init<nb::object, nb::object, std::uint64_t, Nanos, bool>())
      .def("submit", &Turn::submit)
      .def("end", &Turn::end)
      .def("give_up", &Turn::give_up);
});

}  // namespace
}  // namespace coterie
