// Chooses how a large message crosses a host: in two copies through shared memory, or in one, which
// the receiver pulls from the sender's memory through the kernel.
//
// A pull pins each page, and what that costs differs severalfold between processors, kernels and
// page sizes. So the receiver times both, for each range of sizes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "os/os.hpp"

namespace coterie {

class CopyCosts {
 public:
  enum Way { kShared, kPulled };

  // For a rank that has a message of its own to send, and so would make two copies.
  Way choose(std::size_t size) {
    Range& range = range_of(size);
    const unsigned turn = range.messages++;
    if (turn < kFirstTrials) return turn % 2 ? kPulled : kShared;
    const bool pulls = range.cost[kPulled] < 1.8 * range.cost[kShared];
    return pulls != (turn % kBetweenTrials == 0) ? kPulled : kShared;
  }

  // `bytes` of a message of `size` took that long to copy. Page faults and preemption only ever add
  // to a time, so a cost falls at once and rises slowly.
  void note(std::size_t size, Way way, std::size_t bytes, Nanos time) {
    if (bytes < kLeastTimed) return;
    double& cost = range_of(size).cost[way];
    cost = std::min(double(time) / bytes, cost * 1.125);
  }

 private:
  static constexpr unsigned kFirstTrials = 4, kBetweenTrials = 64;
  static constexpr std::size_t kLeastTimed = 32 << 10;

  struct Range {
    double cost[2] = {1e9, 1e9};  // by way, in nanoseconds for each byte
    unsigned messages = 0;
  };

  Range& range_of(std::size_t size) {
    return ranges_[std::min<std::size_t>(std::bit_width(size >> 18) / 2, ranges_.size() - 1)];
  }

  std::array<Range, 5> ranges_;
};

}  // namespace coterie
