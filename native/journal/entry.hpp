// One call in a journal. coterie/_runtime/journal.py reads these bytes, and must change with them.
#pragma once

#include <atomic>

#include "os/os.hpp"

namespace coterie::journal {

enum class Mode : std::uint8_t {
  kBlocking,
  kAsync,
  kWaiting,  // a thread's wait for an asynchronous call, which has an entry of its own
};
enum class State : std::uint8_t { kDone, kFailed, kCancelled, kOpen };

// An entry is filled under the journal's lock, and whichever thread ends the call sets its state. A
// reader takes no lock: it copies the entry, and keeps the copy if the serial is the same
// afterwards.
struct alignas(64) Entry {
  static constexpr std::uint8_t kSummary = 255;  // as a length

  std::uint64_t serial;  // 0 while it is being filled
  std::uint64_t group;
  std::uint64_t number;  // of a collective, from 1. The last step of start-up is 0.
  std::uint64_t signature;
  std::int64_t tag;
  Nanos began;  // without a trace: when it first had to wait, or 0
  Nanos ended;  // only in a trace, as is `thread`
  std::uint32_t thread;
  std::int32_t member;
  Mode mode;
  State state;
  std::uint8_t action, kind, any_tag, length;
  char text[122];  // or a Summary, until it is read
};
static_assert(sizeof(Entry) == 192);

// What entries say about their group.
struct Heading {
  std::uint64_t key = 0;        // the same on all members, and another in each world
  std::uint64_t uncounted = 0;  // collectives that are part of start-up
};

// A task's hold on its entry, which is not reused while it is open.
class Mark {
 public:
  Mark() = default;
  Mark(const Mark&) = delete;
  ~Mark() { close(State::kFailed); }

  // Takes a reading of the clock that was made anyway.
  void waits_since(Nanos now) {
    if (entry_) std::atomic_ref(entry_->began).store(now, std::memory_order_relaxed);
  }
  // `member` is the sender of a message, if that is known.
  void close(State state, int member = -1) {
    if (entry_) [[likely]] {
      std::atomic_ref(std::exchange(entry_, nullptr)->state)
          .store(state, std::memory_order_release);
    } else if (traced_) {
      close_traced(state, member);
    }
  }

  // Whether its entry, or that of the call which it is a part of, shows the thread as blocked.
  bool blocks = false;

 private:
  friend class Journal;
  void close_traced(State state, int member);

  Entry* entry_ = nullptr;
  Entry* traced_ = nullptr;  // instead of `entry_`
};

}  // namespace coterie::journal
