// Chooses between ordinary and streaming stores for filling a ring, or a long result.
#pragma once

#include "kernels/copy.hpp"
#include "os/os.hpp"

namespace coterie::shm {

// Between cores that share a cache, ordinary stores are about twice as fast. Between cores that
// don't, each of those must first take its line back from the reader, and going through memory is
// twice as fast instead. Which holds can't be asked: a hypervisor hides it, and moves the cores
// while the job runs. So now and then a chunk is written half each way, and both are timed.
class Stores {
 public:
  static constexpr std::size_t kLeastStreamed = 4096;

  void copy(std::byte* into, const std::byte* from, std::size_t size) {
    if (size < kLeastStreamed) {
      copy_bytes(into, from, size);
    } else if (--until_trial_ > 0) {
      copy_bytes(into, from, size, votes_ > 0);
    } else {
      trial(into, from, size);
    }
  }

 private:
  static constexpr int kMostVotes = 3;

  [[gnu::noinline]] void trial(std::byte* into, const std::byte* from, std::size_t size);

  int votes_ = 0;  // for streaming
  int until_trial_ = 1;
  bool streams_first_ = false;
};

}  // namespace coterie::shm
