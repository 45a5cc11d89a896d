// A call under way, and the engines that move calls along.
#pragma once

#include <atomic>
#include <optional>

#include "control/health.hpp"
#include "journal/entry.hpp"
#include "journal/summary.hpp"
#include "os/small_vector.hpp"
#include "transport/message.hpp"

namespace coterie {

// The dtypes and shapes that travel with arrays. Engines carry them without looking inside.
struct Descriptors : SmallVector<char, 48> {
  operator std::string_view() const { return {data(), size()}; }
};

class Engine;

// Whoever made it keeps it, and its memory, alive until it is done.
struct Task {
  Task() = default;
  Task(const Task&) = delete;
  COTERIE_HOT virtual ~Task() = default;

  Action action() const { return action_of(summary.kind); }
  virtual std::string text() const { return words.empty() ? in_words(summary) : words; }

  // An engine must not touch the task afterwards.
  COTERIE_HOT void finish(SharedFailure why = nullptr) {
    using enum journal::State;
    mark.close(why ? kFailed : cancelled ? kCancelled : kDone, member);
    if (why) failure = std::move(why);
    done.store(true, std::memory_order_release);
  }
  bool is_done() const { return done.load(std::memory_order_acquire); }
  void start_clock(Nanos now) {
    if (!deadline) deadline = std::min(now + timeout, kNever), mark.waits_since(now);
  }

  Summary summary;
  std::string words;               // instead of the summary's
  std::shared_ptr<Engine> engine;  // unless it is a collective or a message
  std::uint64_t number = 0;        // a collective's place in its group's order
  std::uint64_t signature = 0;     // a hash of what its ranks must agree on
  std::size_t input_size = 0;
  bool is_large = false;  // its caller should let other threads run from the start
  Nanos timeout = kNever;
  Nanos deadline = 0;  // set when the call first has to wait
  mutable Nanos noticed_late = 0;
  journal::Mark mark;

  // The outcome, published by `done`.
  std::atomic<bool> done = false;
  bool cancelled = false;
  int member = -1;  // the sender of a message
  SharedFailure failure;
};

inline Failure gave_up(int rank, const Task& task, const std::string& why) {
  return {Failure::Kind::kLost, task.number, {{rank, Cause::kGaveUp, why}}, task.text()};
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

  std::atomic<std::uint32_t> bell;
  // Grows when anything moves.
  std::atomic<std::uint64_t> moves = 0;
  void count_move() {
    moves.store(moves.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  // Threads that wait for a task. The service thread keeps out of their way.
  std::atomic<int> drivers = 0;
  // Whether the service thread will soon look at it without being woken. See World::engage.
  enum class Attention : std::uint8_t { kAsleep, kNapping, kEngagedAgain };
  std::atomic<Attention> attention = Attention::kAsleep;
  Nanos next_supervision = 0, naps_until = 0;  // the service thread's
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
