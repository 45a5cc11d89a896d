#include "engine/collectives.hpp"

#include <algorithm>

namespace coterie {

Collectives::Collectives(ControlPlane& control, std::shared_ptr<Membership> membership,
                         Channel::Capacity capacity)
    : Engine(Doorbell::bit_of(membership->health->id)),
      control_(control),
      membership_(std::move(membership)),
      health_(*membership_->health),
      diagnosis_(control, *membership_) {
  channel_.emplace(control, membership_->health, membership_->ranks, capacity,
                   membership_->collectives.data());
  channel_->open();
  executor_.emplace(*channel_, membership_->member, membership_->size());
}

void Collectives::start(Task& task) {
  if (is_broken(task)) [[unlikely]]
    return fail(task, false);
  try {
    executor_->start(task);
  } catch (const std::exception& error) {
    give_up(task, error.what());
  }
}

Progress Collectives::step(Task& task) {
  try {
    const Executor::State state = executor_->advance();
    if (state == Executor::State::kFinished) {
      health_.completed.store(task.call + !runs_round_, std::memory_order_relaxed);
      task.finish();
    } else {
      awaited_.store(channel_->awaited(), std::memory_order_relaxed);
      if (state == Executor::State::kStalled) return Progress::kStalled;
    }
  } catch (const std::exception& error) {
    give_up(task, error.what());
  }
  count_move();
  return Progress::kMoved;
}

Nanos Collectives::examine(Task& task, Nanos now) {
  std::unique_lock lock(control_.mutex);
  if (!is_broken(task)) {
    const bool moved = std::exchange(examined_moves_, moves) != moves;
    std::optional<Failure> failure =
        diagnosis_.examine(task, {*channel_, executor_->is_confused(), moved}, now);
    if (!failure) return diagnosis_.next_look();
    if (failure->kind == Failure::Kind::kLost) {
      // Its last message may have come between the last poll and the news of its end.
      const int before = channel_->awaited();
      lock.unlock();
      if (step(task) == Progress::kMoved || channel_->awaited() != before) return now;
      lock.lock();
    }
    control_.fail(health_, std::move(*failure));
  }
  lock.unlock();
  fail(task, true);
  return now;
}

void Collectives::give_up(Task& task, const std::string& why) {
  {
    std::lock_guard lock(control_.mutex);
    control_.fail(health_, gave_up(control_.rank(), task, why));
  }
  fail(task, true);
}

void Collectives::fail(Task& task, bool started) {
  if (started) executor_->abandon();
  std::lock_guard lock(control_.mutex);
  task.finish(health_.ending ? health_.ending : health_.failure);
}

void Collectives::submit(std::shared_ptr<Task> task) {
  task->start_clock(os::now());
  std::lock_guard lock(queue_mutex_);
  queue_.push_back(std::move(task));
  ++queued_;
}

void Collectives::hold(std::uint64_t call) {
  std::lock_guard lock(queue_mutex_);
  held_.push_back(call);
  ++queued_;
}

void Collectives::submit_round(std::shared_ptr<Task> task) {
  {
    std::lock_guard lock(queue_mutex_);
    const auto place = std::ranges::upper_bound(queue_, task->call, {}, &Task::call);
    queue_.insert(place, std::move(task));
    ++queued_;
  }
  if (drivers > 0) control_.doorbell().ring(bell);
}

void Collectives::let_go(std::uint64_t call, bool completed) {
  {
    std::lock_guard lock(queue_mutex_);
    if (completed) health_.completed.store(call + 1, std::memory_order_relaxed);
    std::erase(held_, call);
    --queued_;
  }
  if (drivers > 0) control_.doorbell().ring(bell);
}

Progress Collectives::advance() {
  std::lock_guard lock(drive_);
  if (!running_) {
    std::unique_lock queue_lock(queue_mutex_);
    // A direct call starts only on an empty queue, and so before whatever is in it now.
    if (queue_.empty() || is_direct()) return Progress::kStalled;
    if (!held_.empty() && held_.front() < queue_.front()->call) return Progress::kStalled;
    runs_round_ = !held_.empty() && held_.front() == queue_.front()->call;
    running_ = std::move(queue_.front());
    queue_.pop_front();
    queue_lock.unlock();
    if (channel_) channel_->be_eager(false);
    start(*running_);
  }
  if (!running_->is_done() && step(*running_) == Progress::kStalled) return Progress::kStalled;
  if (running_->is_done()) sweep();
  return Progress::kMoved;
}

// Drops the tasks that are over, failing those that a failure has reached.
void Collectives::sweep() {
  std::size_t over = 0;
  if (running_ && !running_->is_done() && is_broken(*running_)) fail(*running_, true);
  if (running_ && running_->is_done()) running_.reset(), runs_round_ = false, ++over;
  std::unique_lock lock(queue_mutex_);
  for (; !queue_.empty() && is_broken(*queue_.back()); ++over) {
    fail(*queue_.back(), false);
    queue_.pop_back();
  }
  lock.unlock();
  if (over == 0) return;
  queued_ -= over;
  Completions::add();
  if (drivers > 0) control_.doorbell().ring(bell);
}

void Collectives::arm() {
  std::lock_guard lock(drive_);
  if (running_) channel_->arm();
}

Nanos Collectives::supervise(Nanos now) {
  std::lock_guard lock(drive_);
  Nanos next_look = running_ ? examine(*running_, now) : kNever;

  // A call further back may have less time than the one that holds it up.
  std::unique_lock queue_lock(queue_mutex_);
  const auto soonest = std::ranges::min_element(queue_, {}, &Task::deadline);
  if (soonest != queue_.end() && !is_broken(**soonest)) {
    std::lock_guard control_lock(control_.mutex);
    if (auto failure = diagnosis_.overdue(**soonest, now)) {
      control_.fail(health_, std::move(*failure));
    }
    next_look = std::min(next_look, std::max((*soonest)->deadline, now + 10 * kMillisecond));
  }
  queue_lock.unlock();
  sweep();
  return next_look;
}

void Collectives::abandon(Task& task, const std::string& why) {
  std::lock_guard lock(drive_);
  if (task.is_done()) return;
  {
    std::lock_guard control_lock(control_.mutex);
    control_.fail(health_, gave_up(control_.rank(), task, why));
  }
  sweep();
}

void Collectives::shut() {
  std::lock_guard lock(drive_);
  sweep();
  executor_.reset();
  channel_.reset();
}

void Collectives::call_roll(Nanos now) {
  std::lock_guard lock(control_.mutex);
  diagnosis_.call_roll(now, now);
}

std::vector<Blame> Collectives::absentees(const Task& task, Nanos since) {
  std::lock_guard lock(control_.mutex);
  return diagnosis_.absentees(task, since);
}

}  // namespace coterie
