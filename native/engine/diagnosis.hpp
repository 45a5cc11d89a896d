// Works out why a collective is stuck, by asking the other members where they stand.
#pragma once

#include "engine/executor.hpp"
#include "engine/membership.hpp"
#include "engine/task.hpp"

namespace coterie {

// All of it needs the control plane's lock.
class Diagnosis {
 public:
  Diagnosis(ControlPlane& control, Membership& membership)
      : control_(control), membership_(membership), health_(*membership.health) {}

  // Why the running call can't finish, if that is known by now.
  // It has `moved` if it has got anywhere since the last time.
  std::optional<Failure> examine(const Collective& task, Executor::Symptoms symptoms, bool moved,
                                 Nanos now);
  // For any call past its deadline: who is to blame, once the members have had time to answer.
  std::optional<Failure> overdue(const Task& task, Nanos now);
  // When either may know more without any news arriving.
  Nanos next_look() const { return next_look_; }

  // Asks each member that has not answered since then. Returns whether all have.
  bool call_roll(Nanos since, Nanos now);
  // The ranks that hold a call up. None of them has finished its part, or waits for another.
  std::vector<Blame> absentees(const Task& task, Nanos since) const;

 private:
  bool ask_unless_answered(int rank, Nanos since, Nanos now);
  std::vector<Blame> unaccounted(const Task& task, Nanos since) const;
  std::vector<Blame> follow_waits(int first, const Task& task, Nanos since) const;
  int awaited_by(int rank, Nanos since) const;
  bool has_finished(int rank, std::uint64_t call) const;
  std::vector<Blame> disagreement(bool list_all) const;
  std::vector<Blame> losses(const Task& task, const Executor::Symptoms& symptoms, Nanos now);
  void look_again(Nanos when) { next_look_ = std::min(next_look_, when); }

  ControlPlane& control_;
  Membership& membership_;
  GroupHealth& health_;
  std::vector<bool> heard_;  // by member: whether it has sent anything in the current call call
  Nanos stalled_since_ = 0, next_question_ = 0, next_look_ = 0;
};

}  // namespace coterie
