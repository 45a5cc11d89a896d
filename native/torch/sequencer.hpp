// Keeps the collectives that futures' callbacks make in one order on all ranks.
//
// A communication hook such as PowerSGD makes calls from the callbacks of one bucket's future,
// while the backward pass goes on to the next bucket. Left to race, ranks would make those calls in
// different orders. So while a future is open, later calls queue behind it, and its callbacks'
// calls go first. They also do when the future is done before the callback is attached.
#pragma once

#include <condition_variable>
#include <deque>

#include "torch/group.hpp"

namespace coterie::backend {

// Runs tasks in order, on a thread that is there while it has some.
class Sequencer : public std::enable_shared_from_this<Sequencer> {
 public:
  // A task's number, from 1.
  using Ticket = std::uint64_t;

  // Its thread stays for this long after its last task.
  explicit Sequencer(std::chrono::seconds idle_time) : idle_time_(idle_time) {}

  // Whether the caller is a task, or a callback that one has set off.
  bool is_calling() const { return current_ == this; }
  // Whether a call that this thread makes now has to queue.
  bool holds_up_caller() const { return over_ != added_ && !is_calling(); }
  Ticket last() const { return added_; }

  // The task must not throw.
  Ticket add(std::function<void()> task);
  // Returns whether that task has run. `each_tick` may throw.
  bool await(Ticket ticket, Clock::time_point deadline, c10::function_ref<void()> each_tick);

  // A thread that is still inside torch when the interpreter ends would abort the process.
  static void await_all(Clock::time_point deadline);
  static void forget_all() { unfinished_ = 0; }

 private:
  void serve();
  void run_next(std::unique_lock<std::mutex>& lock);

  static inline thread_local const Sequencer* current_ = nullptr;
  static inline std::atomic<int> unfinished_ = 0;  // the tasks of all sequencers

  const std::chrono::seconds idle_time_;
  std::mutex mutex_;
  std::condition_variable has_task_, has_finished_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<Ticket> added_ = 0, over_ = 0;
  Ticket begun_ = 0;
  bool has_thread_ = false;
};

}  // namespace coterie::backend
