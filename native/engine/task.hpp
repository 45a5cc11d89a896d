// A call under way, and the engines that move calls along.
#pragma once

#include <atomic>
#include <optional>

#include "control/health.hpp"
#include "engine/plan.hpp"
#include "journal/entry.hpp"
#include "transport/message.hpp"

namespace coterie {

// One recipe applied to memory. Whoever made it keeps the recipe and the memory alive.
struct Part {
  const Recipe* recipe = nullptr;
  const std::byte* in = nullptr;
  std::size_t in_size = 0;
  std::vector<Extent> scattered;  // instead of `in`: blocks at their addresses
  std::byte* out = nullptr;
  std::size_t out_size = 0;

  // What arrived, when the call describes itself. It is in `own` if it didn't suit `out`.
  std::vector<Extent> blocks, form_blocks;
  std::string forms;
  os::Memory own;
  std::size_t size = 0;
};

class Engine;

struct Task {
  Task() : parts(1) {}

  std::vector<Part> parts;
  const Recipe* lead = nullptr;    // the first part's, which speaks for the whole call
  std::shared_ptr<Engine> engine;  // unless it is a collective or a message
  std::uint64_t call = 0;
  Nanos timeout = kNever;
  Nanos deadline = 0;  // set when the call first has to wait
  mutable Nanos noticed_late = 0;
  journal::Mark mark;
  // A send that a signal may yet interrupt stops short of the step that delivers it, and says so
  // in `awaits_commit`. Its caller looks for signals, and then has the message engine commit it.
  bool needs_commit = false;
  std::atomic<bool> awaits_commit = false;

  // The outcome, published by `done`.
  std::atomic<bool> done = false;
  SharedFailure failure;
  bool cancelled = false;
  bool unfit = false;  // the message that a receive matched isn't what it expects, and still waits
  int member = -1;     // the sender of a message
  std::int64_t tag = 0;
  std::uint64_t arrival = 0;  // the message's place among all that have come to this rank

  const Recipe& recipe() const { return *lead; }
  void finish(SharedFailure why = nullptr) {
    using enum journal::State;
    mark.close(why ? kFailed : cancelled ? kCancelled : kDone, member);
    failure = std::move(why);
    done.store(true, std::memory_order_release);
  }
  bool is_done() const { return done.load(std::memory_order_acquire); }
  void start_clock(Nanos now) {
    if (!deadline) deadline = std::min(now + timeout, kNever), mark.waits_since(now);
  }
};

inline Failure gave_up(int rank, const Task& task, const std::string& why) {
  return {Failure::Kind::kLost, task.call, {{rank, Cause::kGaveUp, why}}, task.recipe().text};
}

enum class Progress { kStalled, kMoved };

// Moves its tasks along on whichever thread calls it: one that waits for a task, or else the
// service thread. Nothing in it blocks, beyond a short lock.
class Engine {
 public:
  explicit Engine(std::uint32_t channel_bit) : bell(channel_bit) {}
  virtual ~Engine() = default;

  // Does a bounded amount of work.
  virtual Progress advance() = 0;
  // Arranges for the doorbell to ring when `advance` has more to do.
  virtual void arm() = 0;
  // Fails the tasks that can't finish or are overdue. Returns when to look again at the latest.
  virtual Nanos supervise(Nanos now) = 0;
  virtual bool is_idle() const = 0;

  const std::uint32_t bell;
  // Grows when anything moves.
  std::atomic<std::uint64_t> moves = 0;
  void count_move() {
    moves.store(moves.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  // Threads that wait for a task. The service thread keeps out of their way.
  std::atomic<int> drivers = 0;
  Nanos next_supervision = 0;  // the service thread's
};

// Counts the tasks that have finished in the background, for waiting on several at once.
class Completions {
 public:
  static std::uint32_t count() { return count_; }
  static void add() {
    ++count_;
    if (sleepers_) os::futex_wake(count_, ~0u);
  }
  static void sleep(std::uint32_t seen, Nanos deadline) {
    ++sleepers_;
    os::futex_wait(count_, seen, ~0u, deadline);
    --sleepers_;
  }

 private:
  static inline std::atomic<std::uint32_t> count_ = kFirstCount;
  static inline std::atomic<int> sleepers_ = 0;
};

}  // namespace coterie
