// A group's collectives, run in the order in which they were issued.
#pragma once

#include <mutex>

#include "engine/diagnosis.hpp"
#include "engine/multiplexed_channel.hpp"

namespace coterie {

// What the groups of a world draw on for their collectives.
struct ChannelPool {
  // So many groups besides the first can have a channel of their own, which they keep until closed.
  static constexpr int kSize = 16;

  ControlPlane& control;
  Messages& messages;
  std::atomic<int> taken = 0;
};

// Calls are issued by one thread at a time. A blocking call with nothing ahead of it goes `Direct`,
// without a lock or an allocation. Any other is queued.
class Collectives final : public Engine {
 public:
  // What the plans need, as coterie/_plans/cost.py works it out.
  struct Needs {
    Channel::Capacity capacity;
    Chunking chunking;
  };

  // Between `begin_direct` and `end_direct`.
  class Direct {
   public:
    Direct(Collectives& engine, Collective& task)
        : bell(engine.bell), moves(engine.moves), engine_(engine), task_(task) {}

    COTERIE_HOT void start(bool eager) { engine_.start(task_, eager); }
    COTERIE_HOT Progress advance() {
      return task_.is_done() ? Progress::kStalled : engine_.step(task_);
    }
    void arm() { engine_.executor_->arm(); }
    Nanos supervise(Nanos now) { return task_.is_done() ? now : engine_.examine(task_, now); }
    void give_up(const std::string& why) { engine_.give_up(task_, why); }

    const std::atomic<std::uint32_t>& bell;
    const std::atomic<std::uint64_t>& moves;

   private:
    Collectives& engine_;
    Collective& task_;
  };

  // Unless it `is_first` in its world, it begins on the message engine's channels.
  Collectives(ChannelPool& pool, std::shared_ptr<Membership> membership, Needs needs,
              bool is_first);

  std::uint64_t next_call() const { return health_.issued.load(std::memory_order_relaxed); }
  // Takes the next sequence number.
  std::uint64_t issue() {
    const std::uint64_t call = next_call();
    health_.issued.store(call + 1, std::memory_order_relaxed);
    return call;
  }
  // Only while it is idle, and before another call is issued.
  void begin_direct() { direct_.store(true, std::memory_order_relaxed); }
  void end_direct() { direct_.store(false, std::memory_order_release); }
  bool is_alone() const { return queued_ == 1; }
  bool is_multiplexed() const { return bell.load(std::memory_order_relaxed) != own_bell_; }
  // Calls are queued by their numbers.
  void submit(Collective& task);
  // A call of several rounds is a task for each, all with its number. From `hold` until `let_go`,
  // no later call starts.
  void hold(std::uint64_t call);
  void let_go(std::uint64_t call, bool completed);
  // Fails a queued task, and with it the group. It is done when this returns.
  void abandon(Task& task, const std::string& why);
  // For a group that is closed: the first fails its queued tasks, and the second, once no thread is
  // in any of its calls, frees its channel.
  void sweep();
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
    return task.number >= health_.broken_from.load(std::memory_order_relaxed);
  }
  void open_channel();
  [[gnu::noinline]] std::uint32_t begin_without_channel(const Collective& task);
  void start(Collective& task, bool eager);
  Progress step(Collective& task);
  Nanos examine(Collective& task, Nanos now);
  void give_up(Collective& task, const std::string& why);
  void fail(Collective& task, bool started);
  void finish(Collective& task, SharedFailure failure = nullptr);
  void fail_broken();

  ChannelPool& pool_;
  ControlPlane& control_;
  const std::shared_ptr<Membership> membership_;
  GroupHealth& health_;
  const Needs needs_;
  const std::uint32_t own_bell_;
  std::unique_ptr<Executor> executor_;
  MultiplexedChannel* multiplexed_ = nullptr;  // the executor's
  bool has_channel_ = false, uses_pool_ = false;
  Diagnosis diagnosis_;
  std::uint64_t examined_moves_ = 0;
  std::atomic<int> awaited_ = 0;
  std::atomic<bool> direct_ = false;

  std::mutex drive_;  // for the above, unless a direct call has them, and for `running_`
  Collective* running_ = nullptr;
  bool runs_round_ = false;  // `running_` is only a part of its call
  std::mutex queue_mutex_;
  List<Collective> queue_;
  std::vector<std::uint64_t> held_;
  std::atomic<std::size_t> queued_ = 0;  // counts the running one too, and the calls held
};

}  // namespace coterie
