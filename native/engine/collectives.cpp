#include "engine/collectives.hpp"

#include <algorithm>

#include "engine/agreed_flags.hpp"

namespace coterie {
namespace {

// About what it takes to open a channel. A group asks for one once it has lost that much without.
constexpr Nanos kCostOfChannel = 2 * kMillisecond;

}  // namespace

Collectives::Collectives(ChannelPool& pool, std::shared_ptr<Membership> membership, Needs needs,
                         bool is_first)
    : Engine(Doorbell::bit_of(membership->health->id) | pool.messages.bell),
      pool_(pool),
      control_(pool.control),
      membership_(std::move(membership)),
      health_(*membership_->health),
      needs_(needs),
      own_bell_(Doorbell::bit_of(health_.id)),
      diagnosis_(control_, *membership_) {
  if (is_first) open_channel();
}

void Collectives::open_channel() {
  Membership& group = *membership_;
  auto executor = std::make_unique<ExecutorOn<Channel>>(group.member, group.size(), needs_.chunking,
                                                        control_, group.health, group.ranks,
                                                        needs_.capacity, group.collectives.data());
  executor->channel().open();
  if (std::exchange(multiplexed_, nullptr)) pool_.messages.forget_collectives(group);
  executor_ = std::move(executor);
  has_channel_ = true;
  bell = own_bell_;
}

// Returns this rank's say on whether the group gets a channel after this call.
std::uint32_t Collectives::begin_without_channel(const Collective& task) {
  if (uses_pool_) return open_channel(), 0;
  Membership& group = *membership_;
  if (!executor_) {
    const auto& [least, most, pieces] = needs_.chunking;
    const std::size_t chunk = std::min(most, MultiplexedChannel::kLargestPayload);
    auto executor = std::make_unique<ExecutorOn<MultiplexedChannel>>(
        group.member, group.size(), Chunking{std::min(least, chunk), chunk, pieces}, pool_.messages,
        group, needs_.capacity.depth);
    multiplexed_ = &executor->channel();
    executor_ = std::move(executor);
  }
  multiplexed_->begin_round();
  if (group.size() == 1 || pool_.taken >= ChannelPool::kSize) return agreed_flags::kRefusesChannel;
  // Only a channel can lend them.
  const Part& part = task.first;
  const bool has_shared_array = part.in_size >= kLeastLent && Arena::get().locate(part.in, 1);
  const bool wants = has_shared_array || multiplexed_->overhead() > kCostOfChannel;
  return wants ? agreed_flags::kWantsChannel : 0;
}

COTERIE_HOT void Collectives::start(Collective& task, bool eager) {
  if (is_broken(task)) [[unlikely]]
    return fail(task, false);
  try {
    const std::uint32_t flags = has_channel_ ? 0 : begin_without_channel(task);
    executor_->start(task, flags, eager);
  } catch (const std::exception& error) {
    give_up(task, error.what());
  }
}

COTERIE_HOT Progress Collectives::step(Collective& task) {
  try {
    const Executor::State state = executor_->advance();
    if (state == Executor::State::kFinished) {
      if (multiplexed_ && agreed_flags::opens_channel(executor_->flags())) {
        uses_pool_ = true, ++pool_.taken;
      }
      task.complete();
      health_.completed.store(task.number + !runs_round_, std::memory_order_relaxed);
      finish(task);
    } else {
      awaited_.store(executor_->awaited(), std::memory_order_relaxed);
      if (state == Executor::State::kStalled) return Progress::kStalled;
    }
  } catch (const std::exception& error) {
    give_up(task, error.what());
  }
  count_move();
  return Progress::kMoved;
}

Nanos Collectives::examine(Collective& task, Nanos now) {
  Executor::Symptoms symptoms = executor_->symptoms();
  const int awaited = symptoms.awaited;
  std::unique_lock lock(control_.mutex);
  if (!is_broken(task)) {
    const bool moved = std::exchange(examined_moves_, moves) != moves;
    std::optional<Failure> failure = diagnosis_.examine(task, std::move(symptoms), moved, now);
    if (!failure) return diagnosis_.next_look();
    if (failure->kind == Failure::Kind::kLost) {
      // Its last message may have come between the last poll and the news of its end.
      lock.unlock();
      if (step(task) == Progress::kMoved || executor_->awaited() != awaited) return now;
      lock.lock();
    }
    control_.fail(health_, std::move(*failure));
  }
  lock.unlock();
  fail(task, true);
  return now;
}

void Collectives::give_up(Collective& task, const std::string& why) {
  {
    std::lock_guard lock(control_.mutex);
    control_.fail(health_, gave_up(control_.rank(), task, why));
  }
  fail(task, true);
}

void Collectives::fail(Collective& task, bool started) {
  if (started && executor_) executor_->abandon();
  std::unique_lock lock(control_.mutex);
  SharedFailure failure = health_.ending ? health_.ending : health_.failure;
  lock.unlock();
  finish(task, std::move(failure));
}

COTERIE_HOT void Collectives::finish(Collective& task, SharedFailure failure) {
  if (!task.is_queued) return task.finish(std::move(failure));
  if (&task == running_) running_ = nullptr, runs_round_ = false;
  task.finish(std::move(failure));
  --queued_;
  Completions::add();
  if (drivers > 0 && control_.doorbell().has_sleeper(bell)) control_.doorbell().ring(bell);
}

void Collectives::submit(Collective& task) {
  task.is_queued = true;
  std::lock_guard lock(queue_mutex_);
  Collective* previous = queue_.back();
  while (previous && previous->number > task.number) previous = previous->previous;
  queue_.insert_after(previous, task);
  ++queued_;
}

void Collectives::hold(std::uint64_t call) {
  std::lock_guard lock(queue_mutex_);
  held_.push_back(call);
  ++queued_;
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
    if (queue_.empty() || direct_.load(std::memory_order_acquire)) return Progress::kStalled;
    if (!held_.empty() && held_.front() < queue_.front()->number) return Progress::kStalled;
    runs_round_ = !held_.empty() && held_.front() == queue_.front()->number;
    queue_.erase(*(running_ = queue_.front()));
    queue_lock.unlock();
    start(*running_, false);
  }
  return running_ ? step(*running_) : Progress::kMoved;
}

// Fails the tasks that a failure has reached.
void Collectives::fail_broken() {
  if (running_ && is_broken(*running_)) fail(*running_, true);
  std::lock_guard lock(queue_mutex_);
  for (Collective* last; (last = queue_.back()) && is_broken(*last);) {
    queue_.erase(*last);
    fail(*last, false);
  }
}

void Collectives::arm() {
  std::lock_guard lock(drive_);
  if (running_) executor_->arm();
}

Nanos Collectives::supervise(Nanos now) {
  std::lock_guard lock(drive_);
  Nanos next_look = running_ ? examine(*running_, now) : kNever;

  // A call further back may have less time than the one that holds it up.
  std::unique_lock queue_lock(queue_mutex_);
  const Collective* soonest = queue_.front();
  queue_.for_each([&](const Collective& each) {
    if (each.deadline < soonest->deadline) soonest = &each;
  });
  if (soonest && !is_broken(*soonest)) {
    std::lock_guard control_lock(control_.mutex);
    if (auto failure = diagnosis_.overdue(*soonest, now)) {
      control_.fail(health_, std::move(*failure));
    }
    next_look = std::min(next_look, std::max(soonest->deadline, now + 10 * kMillisecond));
  }
  queue_lock.unlock();
  fail_broken();
  return next_look;
}

void Collectives::abandon(Task& task, const std::string& why) {
  std::lock_guard lock(drive_);
  if (task.is_done()) return;
  {
    std::lock_guard control_lock(control_.mutex);
    control_.fail(health_, gave_up(control_.rank(), task, why));
  }
  fail_broken();
}

void Collectives::sweep() {
  std::lock_guard lock(drive_);
  fail_broken();
}

void Collectives::shut() {
  std::lock_guard lock(drive_);
  fail_broken();
  {
    std::lock_guard queue_lock(queue_mutex_);
    queued_ -= std::exchange(held_, {}).size();
  }
  pool_.messages.forget_collectives(*membership_);
  multiplexed_ = nullptr;
  executor_.reset();
  if (std::exchange(uses_pool_, false)) --pool_.taken;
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
