// A group's collectives, run in the order in which they were issued.
#pragma once

#include <deque>
#include <mutex>

#include "engine/diagnosis.hpp"
#include "engine/executor.hpp"

namespace coterie {

// Calls are issued by one thread at a time. A blocking call with nothing ahead of it goes `Direct`,
// without a lock or an allocation. Any other is queued.
class Collectives final : public Engine {
 public:
  class Direct {
   public:
    Direct(Collectives& engine, Task& task)
        : bell(engine.bell), moves(engine.moves), engine_(engine), task_(task) {
      engine.direct_.store(true, std::memory_order_relaxed);
    }
    ~Direct() { engine_.direct_.store(false, std::memory_order_release); }

    void start(bool eager) {
      engine_.channel_->be_eager(eager);
      engine_.start(task_);
    }
    Progress advance() { return task_.is_done() ? Progress::kStalled : engine_.step(task_); }
    void arm() { engine_.channel_->arm(); }
    Nanos supervise(Nanos now) { return task_.is_done() ? now : engine_.examine(task_, now); }
    void give_up(const std::string& why) { engine_.give_up(task_, why); }
    int awaited() const { return engine_.awaited(); }

    const std::uint32_t bell;
    const std::atomic<std::uint64_t>& moves;

   private:
    Collectives& engine_;
    Task& task_;
  };

  Collectives(ControlPlane& control, std::shared_ptr<Membership> membership,
              Channel::Capacity capacity);

  std::uint64_t next_call() const { return health_.issued.load(std::memory_order_relaxed); }
  // Takes the next sequence number.
  std::uint64_t issue() {
    const std::uint64_t call = next_call();
    health_.issued.store(call + 1, std::memory_order_relaxed);
    return call;
  }
  bool is_direct() const { return direct_.load(std::memory_order_acquire); }
  bool is_alone() const { return queued_ == 1; }
  void submit(std::shared_ptr<Task> task);
  // A call of several rounds is a task for each, all with its number. From `hold` until `let_go`,
  // no later call starts.
  void hold(std::uint64_t call);
  void submit_round(std::shared_ptr<Task> task);
  void let_go(std::uint64_t call, bool completed);
  // Fails a queued task, and with it the group. It is done when this returns.
  void abandon(Task& task, const std::string& why);
  // Frees the channel, once the group is closed and no direct call runs.
  void shut();

  int awaited() const { return awaited_.load(std::memory_order_relaxed); }
  // For naming the ranks that a long wait is for: ask, and some time later collect.
  void call_roll(Nanos now);
  std::vector<Blame> absentees(const Task& task, Nanos since);

  Progress advance() override;
  void arm() override;
  Nanos supervise(Nanos now) override;
  bool is_idle() const override { return queued_.load(std::memory_order_acquire) == 0; }

 private:
  bool is_broken(const Task& task) const {
    return task.call >= health_.broken_from.load(std::memory_order_relaxed);
  }
  void start(Task& task);
  Progress step(Task& task);
  Nanos examine(Task& task, Nanos now);
  void give_up(Task& task, const std::string& why);
  void fail(Task& task, bool started);
  void sweep();

  ControlPlane& control_;
  const std::shared_ptr<Membership> membership_;
  GroupHealth& health_;
  std::optional<Channel> channel_;
  std::optional<Executor> executor_;
  Diagnosis diagnosis_;
  std::uint64_t examined_moves_ = 0;
  std::atomic<int> awaited_ = 0;
  std::atomic<bool> direct_ = false;

  std::mutex drive_;  // for the above, unless a direct call has them, and for `running_`
  std::shared_ptr<Task> running_;
  bool runs_round_ = false;  // `running_` is only a part of its call
  std::mutex queue_mutex_;
  std::deque<std::shared_ptr<Task>> queue_;
  std::deque<std::uint64_t> held_;
  std::atomic<std::size_t> queued_ = 0;  // counts the running one too, and the calls held
};

}  // namespace coterie
