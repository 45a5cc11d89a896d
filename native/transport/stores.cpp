#include "transport/stores.hpp"

#include <algorithm>

namespace coterie::shm {

void Stores::trial(std::byte* into, const std::byte* from, std::size_t size) {
  const std::size_t half = size / 2 / 64 * 64;
  streams_first_ = !streams_first_;
  const Nanos start = os::now();
  copy_bytes(into, from, half, streams_first_);
  const Nanos middle = os::now();
  copy_bytes(into + half, from + half, size - half, !streams_first_);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  Nanos streamed = middle - start, cached = os::now() - middle;
  if (!streams_first_) std::swap(streamed, cached);

  // Streaming costs the reader more, so it has to win clearly.
  const int before = votes_;
  votes_ = std::clamp(votes_ + (4 * cached > 5 * streamed ? 1 : -1), 1 - kMostVotes, kMostVotes);
  until_trial_ = votes_ == before ? 256 : 4;
}

}  // namespace coterie::shm
