#include "journal/journal.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace coterie::journal {
namespace {

constexpr std::uint64_t kMostRecent = 32;

static_assert(sizeof(Summary) <= sizeof Entry::text);

Entry first_memory[Journal::kBlocking + Journal::kAsync];

template <class T>
T load(T& value) {
  return std::atomic_ref(value).load(std::memory_order_acquire);
}

}  // namespace

constinit Journal calls(first_memory);

std::string Journal::read() const {
  std::string bytes;
  for (const Ring& ring : rings_) {
    const std::uint64_t next = ring.next.load(std::memory_order_relaxed);
    for (std::uint64_t age = 1; age <= std::min(next, ring.mask + 1); ++age) {
      Entry& entry = ring.entries[(next - age) & ring.mask];
      const std::uint64_t serial = load(entry.serial);
      if (serial == 0 || (age > kMostRecent && load(entry.state) != State::kOpen)) continue;
      Entry copy;
      std::memcpy(&copy, &entry, sizeof copy);
      std::atomic_thread_fence(std::memory_order_acquire);
      if (load(entry.serial) != serial) continue;
      if (copy.length == Entry::kSummary) {
        Summary summary;
        std::memcpy(&summary, copy.text, sizeof summary);
        copy.length = in_words(summary).copy(copy.text, sizeof copy.text);
      }
      bytes.append(reinterpret_cast<const char*>(&copy), sizeof copy);
      if (bytes.size() >= 2 * (kBlocking + kAsync) * sizeof copy) return bytes;  // only in a trace
    }
  }
  return bytes;
}

void Journal::trace_into(const os::Fd& segment) {
  const std::size_t size = std::max(os::segment_size(segment), sizeof(Preface));
  const std::uint64_t capacity = std::bit_floor((size - sizeof(Preface)) / sizeof(Entry) / 2);
  if (capacity < kAsync) throw std::length_error("the trace's memory is too small");
  // Never unmapped: a call may end at any time, until the process does.
  trace_ = reinterpret_cast<Preface*>((new os::Mapping(segment))->data());
  trace_->capacity = capacity;
  traced_in_ = os::fork_count;
  auto* entries = reinterpret_cast<Entry*>(trace_ + 1);
  for (Ring& ring : rings_) {
    ring.entries = std::exchange(entries, entries + capacity);
    ring.mask = capacity - 1;
  }
}

// The old memory stays, since the tasks that came with the fork still point into it.
void Journal::start_afresh() { std::construct_at(this, new Entry[kBlocking + kAsync]()); }

void Journal::describe(std::string_view group) {
  if (!trace_ || group.size() > sizeof trace_->groups - trace_->groups_size) return;
  const std::uint64_t size = trace_->groups_size;
  group.copy(trace_->groups + size, group.size());
  std::atomic_ref(trace_->groups_size).store(size + group.size(), std::memory_order_release);
}

void Journal::open_traced(Mark& mark, Entry& entry, const std::string& text) {
  static std::uint32_t threads = 0;
  thread_local const std::uint32_t thread = ++threads;
  entry.thread = thread;
  entry.length = text.copy(entry.text, sizeof entry.text);
  entry.began = os::now();
  mark.traced_ = &entry;
}

void Mark::close_traced(State state, int member) {
  Entry& entry = *std::exchange(traced_, nullptr);
  if (!calls.trace_ || calls.traced_in_ != os::fork_count) return;  // it is the parent's entry
  entry.ended = os::now();
  if (member >= 0) entry.member = member;
  const bool starts_up = entry.action == 0 && entry.number == 0;
  if (entry.mode != Mode::kWaiting && !starts_up) {
    Preface::Total& total = calls.trace_->totals[entry.kind];
    std::atomic_ref(total.calls).fetch_add(1, std::memory_order_relaxed);
    std::atomic_ref(total.time).fetch_add(entry.ended - entry.began, std::memory_order_relaxed);
  }
  std::atomic_ref(entry.state).store(state, std::memory_order_release);
}

}  // namespace coterie::journal
