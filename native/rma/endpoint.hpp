// What the two ends of one-sided calls have in common.
#pragma once

#include <mutex>

#include "engine/membership.hpp"
#include "engine/task.hpp"

namespace coterie::rma {

// A one-sided call under way. Whoever made it keeps its arrays alive until it is done.
struct Operation : Task {
  // `peer` is the member that it waits for, or -1.
  Operation(std::shared_ptr<Membership> group, std::string text, int peer)
      : membership(std::move(group)) {
    words = std::move(text);
    summary.peer = peer;
  }

  SharedFailure failure_of(Failure::Kind kind, std::vector<Blame> blames) const {
    return std::make_shared<Failure>(Failure{kind, kNoCall, std::move(blames), text(), timeout});
  }

  const std::shared_ptr<Membership> membership;
};

// An origin's lock comes before a target's, and that before the control plane's.
class Endpoint : public Engine {
 public:
  Endpoint(ControlPlane& control, std::uint32_t bit) : Engine(bit), control_(control) {}

  // Ends a call, which is done when this returns. With no reason it is cancelled, if it can be.
  virtual void abandon(Operation& call, const std::string& why) = 0;
  // Undoes a call that has succeeded, if it can. It then counts as cancelled.
  virtual void undo(Operation& call) = 0;
  // Why a group is over, if it is.
  SharedFailure ending_of(const Membership& membership) {
    std::lock_guard lock(control_.mutex);
    return membership.health->ending;
  }

 protected:
  // A thread that polls takes the lock again at once, and could keep out one that holds the GIL.
  std::unique_lock<std::mutex> acquire() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) ++contenders_, lock.lock(), --contenders_;
    return lock;
  }
  std::unique_lock<std::mutex> acquire_last() {
    if (contenders_ > 0) os::yield();
    return std::unique_lock(mutex_);
  }

  void finish(Operation& call, SharedFailure failure = nullptr) {
    call.finish(std::move(failure));
    Completions::add();
    count_move();
    wake_drivers();
  }
  void wake_drivers() {
    if (drivers > 0 && control_.doorbell().has_sleeper(bell)) control_.doorbell().ring(bell);
  }
  SharedFailure given_up(const Operation& call, const std::string& why) const {
    return call.failure_of(Failure::Kind::kLost, {{control_.rank(), Cause::kGaveUp, why}});
  }

  // Why a call that needs `ranks` can't go on, if so. A rank that left may have sent what is needed
  // first, so whoever finds a loss must read that rank's channel before believing it. Only a call
  // that has to wait gives the time.
  SharedFailure find_failure(const Operation& call, std::span<const int> ranks,
                             std::optional<Nanos> now) {
    std::lock_guard lock(control_.mutex);
    GroupHealth& health = *call.membership->health;
    if (health.ending) return health.ending;
    std::vector<Blame> blames;
    for (const int rank : ranks) {
      if (const auto end = absence(control_, health, rank)) blames.push_back(*end);
      // Once asked, a rank has a control connection on which it will say when it leaves.
      if (!health.reports.contains(rank)) control_.ask(health, rank, os::now());
    }
    if (!blames.empty()) return call.failure_of(Failure::Kind::kLost, blames);
    if (!now) return nullptr;
    if (auto failure = summons(health, kNoCall, call.text())) {
      return std::make_shared<Failure>(std::move(*failure));
    }
    if (*now < call.deadline) return nullptr;
    for (const int rank : ranks) blames.push_back({rank, Cause::kSlow, ""});
    return call.failure_of(Failure::Kind::kDeadline, control_.blame_shortages(blames));
  }
  // For `Group.lost`, once a loss has been believed.
  void record_loss(const Operation& call, const Failure& failure) {
    std::lock_guard lock(control_.mutex);
    for (const Blame& blame : failure.blames) {
      if (blame.cause == Cause::kLeft || blame.cause == Cause::kVanished) {
        call.membership->health->missed.insert(blame.rank);
      }
    }
  }

  ControlPlane& control_;

 private:
  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;
};

}  // namespace coterie::rma
