// The segment that a rank shares with all others on its host, for as long as their world lasts.
//
// It holds the rank's doorbell, the flags by which the others call for its attention, a ring of
// control frames to each of them, and the pools from which it sends them payloads. The ranks of a
// host are told apart by their local index.
#pragma once

#include <bit>
#include <string>

#include "os/net.hpp"
#include "transport/doorbell.hpp"

namespace coterie::shm {

// Bytes from one rank to one other.
class FrameRing {
 public:
  FrameRing(std::byte* memory, std::size_t size);

  // Returns how many it took.
  std::size_t write(os::Bytes bytes);
  // Appends what has come. Returns whether the writer has more, for which there is now room.
  bool read(std::string& into);
  bool is_empty() const { return counts_.written == counts_.read; }

 private:
  struct alignas(64) Counts {
    std::atomic<std::uint64_t> written, read;
    std::atomic<bool> wants_room;
  };

  Counts& counts_;
  const std::span<std::byte> bytes_;
};

class RankSegment {
 public:
  // What a flag says of the rank whose index it has.
  enum Flag { kSentFrames, kHasEnded, kSentMessages, kSentRequests, kFlags };
  // Each belongs to one engine.
  enum Pool { kMessagePool, kOriginPool, kTargetPool, kPools };

  // Up to so many ranks on a host, each pair's channels have rings. With more they share the pools,
  // and a sender says by a flag that it has sent.
  static constexpr int kMostWithRings = 2;

  static std::size_t size(int local_size) { return offset_of(kPools, local_size); }
  // Where a pool begins, which is where all before it ends.
  static std::size_t offset_of(int pool, int local_size);
  static std::size_t size_of(Pool pool, int local_size);

  RankSegment(const os::Fd& segment, int local_size, std::function<void()> wake_service);

  const Doorbell& doorbell() const { return doorbell_; }
  FrameRing ring_to(int index) const;
  std::span<std::byte> pool(Pool pool) const;

  // Returns whether it was down. Whoever takes it then sees all that was written before.
  bool raise(Flag flag, int index) const {
    std::atomic<std::uint64_t>& word = words(flag)[index / 64];
    const std::uint64_t bit = std::uint64_t{1} << index % 64;
    // Writing each time would move the line between all senders. The fences, here and in `take`,
    // are for one that finds its flag still up.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return !(word.load(std::memory_order_relaxed) & bit) && !(word.fetch_or(bit) & bit);
  }
  // Lowers the flags that are up, and gives their indices.
  template <class Visit>
  void take(Flag flag, Visit visit) const {
    for (int first = 0; first < local_size_; first += 64) {
      std::atomic<std::uint64_t>& word = words(flag)[first / 64];
      if (!word.load(std::memory_order_relaxed)) continue;
      std::uint64_t bits = word.exchange(0);
      std::atomic_thread_fence(std::memory_order_seq_cst);
      for (; bits; bits &= bits - 1) visit(first + std::countr_zero(bits));
    }
  }

  struct Standing {
    std::atomic<Nanos> patrolled_at;  // when its owner last looked whether the next ranks live
    std::atomic<bool> end_is_known;   // every other rank has been told that its owner has ended
    std::uint64_t mark,
        mark_address;  // a random word, and where its owner keeps it in private memory
  };
  Standing& standing() const { return *reinterpret_cast<Standing*>(mapping_.data() + kApart); }

 private:
  static constexpr std::size_t kApart = 128;

  static std::size_t flags_offset(int flag, int local_size) {
    return 2 * kApart + flag * round_up((local_size + 7) / 8, kApart);
  }
  static std::size_t ring_offset(int index, int local_size);
  std::atomic<std::uint64_t>* words(Flag flag) const {
    return reinterpret_cast<std::atomic<std::uint64_t>*>(mapping_.data() +
                                                         flags_offset(flag, local_size_));
  }

  const os::Mapping mapping_;
  const int local_size_;
  const Doorbell doorbell_;
};

}  // namespace coterie::shm
