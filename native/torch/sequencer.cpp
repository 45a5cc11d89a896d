#include "torch/sequencer.hpp"

#include <pthread.h>

#include <thread>

namespace coterie::backend {
namespace {

constexpr auto kTick = std::chrono::milliseconds(50);

}  // namespace

Sequencer::Ticket Sequencer::add(std::function<void()> task) {
  std::lock_guard lock(mutex_);
  if (!has_thread_) std::thread([self = shared_from_this()] { self->serve(); }).detach();
  has_thread_ = true;
  tasks_.push_back(std::move(task));
  ++unfinished_;
  has_task_.notify_one();
  return ++added_;
}

void Sequencer::serve() {
  pthread_setname_np(pthread_self(), "coterie-torch");
  current_ = this;
  WithoutGil::is_spared = true;
  std::unique_lock lock(mutex_);
  while (has_task_.wait_for(lock, idle_time_, [&] { return !tasks_.empty(); })) {
    run_next(lock);
    over_ = begun_;
    has_finished_.notify_all();
  }
  has_thread_ = false;
}

void Sequencer::run_next(std::unique_lock<std::mutex>& lock) {
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  ++begun_;
  lock.unlock();
  task();
  task = nullptr;
  --unfinished_;
  lock.lock();
}

bool Sequencer::await(Ticket ticket, Clock::time_point deadline,
                      c10::function_ref<void()> each_tick) {
  if (over_ >= ticket) return true;
  std::unique_lock lock(mutex_);
  if (is_calling()) {
    while (begun_ < ticket) run_next(lock);
    return true;
  }
  const auto is_over = [&] { return over_ >= ticket; };
  while (!has_finished_.wait_until(lock, std::min(deadline, Clock::now() + kTick), is_over)) {
    if (Clock::now() >= deadline) return false;
    lock.unlock();
    each_tick();
    lock.lock();
  }
  return true;
}

void Sequencer::await_all(Clock::time_point deadline) {
  while (unfinished_ > 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace coterie::backend
