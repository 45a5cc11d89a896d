// This process's recent calls. `coterie status` reads them, and a trace is the same journal made
// large, timed, and kept in memory that the launcher holds on to.
#pragma once

#include <cstring>
#include <mutex>
#include <string>

#include "journal/entry.hpp"
#include "journal/summary.hpp"
#include "os/biased_lock.hpp"

namespace coterie::journal {

// The start of a trace's memory. The blocking calls' ring follows, and then the others'.
struct alignas(64) Preface {
  struct Total {
    std::uint64_t calls;
    Nanos time;
  };

  std::uint64_t capacity;  // of each ring
  std::uint64_t groups_size;
  Total totals[kKinds];
  char groups[(1 << 20) - 16 - sizeof totals];  // their descriptions, end to end
};
static_assert(sizeof(Preface) == 1 << 20);

class Journal {
 public:
  static constexpr std::size_t kBlocking = 64, kAsync = 256;

  constexpr explicit Journal(Entry* memory)
      : rings_{{memory, kBlocking - 1}, {memory + kBlocking, kAsync - 1}} {}

  // Calls take their places in their groups' orders under it too, so that one lock serves both.
  os::BiasedLock lock;

  // Needs the lock. `Task` is the engines'.
  template <class Task>
  COTERIE_HOT void open(Mark& mark, const Heading& group, const Task& task, Mode mode) {
    mark.blocks = mode != Mode::kAsync;
    Entry* const entry = take(mode);
    if (!entry) [[unlikely]]
      return;
    std::atomic_ref(entry->serial).store(0, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_release);
    entry->group = group.key;
    const Summary& summary = task.summary;
    const bool is_message = task.action() != Action::kCollective;
    entry->number = task.number + 1 - group.uncounted;
    entry->signature = task.signature;
    entry->tag = is_message ? summary.number : 0;
    entry->began = 0;
    entry->member = is_message ? summary.peer : -1;
    entry->mode = mode;
    entry->state = State::kOpen;
    entry->action = static_cast<std::uint8_t>(task.action());
    entry->kind = static_cast<std::uint8_t>(summary.kind);
    entry->any_tag = is_message && summary.flag;
    if (trace_) [[unlikely]] {
      open_traced(mark, *entry, task.text());  // Another process reads it, maybe after this one.
    } else if (mark.entry_ = entry; task.words.empty()) [[likely]] {
      entry->length = Entry::kSummary;
      std::memcpy(entry->text, &summary, sizeof summary);
    } else {
      entry->length = task.words.copy(entry->text, sizeof entry->text);
    }
    std::atomic_ref(entry->serial).store(++serial_, std::memory_order_release);
  }

  // The entries that are open, and the latest others.
  std::string read() const;
  // How many calls have found no free entry.
  std::uint64_t missed() const { return missed_.load(std::memory_order_relaxed); }

  // Both only while this process has no group. The second is for a forked child.
  void trace_into(const os::Fd& segment);
  void start_afresh();
  // Adds a group's description to the trace, if there is one and it has room.
  void describe(std::string_view group);
  bool is_tracing() const { return trace_; }

 private:
  friend class Mark;

  struct Ring {
    Entry* entries;
    std::uint64_t mask;
    std::atomic<std::uint64_t> next = 0;
  };

  // An open entry is passed over, so a call stays in sight however many others follow it. With
  // thousands under way the search must be short, and these can't crowd out the blocking ones.
  Entry* take(Mode mode) {
    Ring& ring = rings_[mode == Mode::kAsync];
    for (std::size_t tries = mode == Mode::kAsync ? 8 : kBlocking; tries > 0; --tries) {
      const std::uint64_t next = ring.next.load(std::memory_order_relaxed);
      ring.next.store(next + 1, std::memory_order_relaxed);
      Entry& entry = ring.entries[next & ring.mask];
      if (std::atomic_ref(entry.state).load(std::memory_order_acquire) != State::kOpen) [[likely]]
        return &entry;
    }
    missed_.store(missed() + 1, std::memory_order_relaxed);
    return nullptr;
  }
  void open_traced(Mark& mark, Entry& entry, const std::string& text);

  Ring rings_[2];
  std::uint64_t serial_ = 0;
  Preface* trace_ = nullptr;
  unsigned traced_in_ = 0;  // a count of forks
  std::atomic<std::uint64_t> missed_ = 0;
};

extern Journal calls;

// Shows a thread as blocked on a call for as long as it lasts, unless the call's own entry does.
class Wait {
 public:
  template <class Task>
  Wait(const Task& awaited, const Heading& group) {
    if (awaited.mark.blocks) return;
    std::lock_guard lock(calls.lock);
    calls.open(mark_, group, awaited, Mode::kWaiting);
    mark_.waits_since(os::now());
  }
  ~Wait() { mark_.close(State::kDone); }

 private:
  Mark mark_;
};

}  // namespace coterie::journal
