// Buffers that two ranks pass back and forth. A pair buffer belongs to whoever received it last.
//
// Writing to a ring takes each cache line back from the core that read it a lap ago. The lines of a
// pair buffer that a rank has just read are in its cache already, so an exchange moves each line
// between the cores once and not twice. A rank that only sends runs out of pair buffers, and uses
// its ring.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace coterie::shm {

// One rank's side. It numbers the pair buffers in its own segment first, and then those in the
// other's.
class PairBuffers {
 public:
  static constexpr std::size_t kEach = 3;

  // These come in either order, the second before the other's first message is read.
  void add_own(std::byte* own, std::size_t bytes) {
    bytes_ = bytes;
    for (std::size_t i = 0; i < kEach; ++i) places_[i] = own + i * bytes, take(i);
  }
  void add_theirs(std::byte* theirs, std::size_t bytes) {
    for (std::size_t i = 0; i < kEach; ++i) places_[kEach + i] = theirs + i * bytes;
  }

  // The pair buffer that came last, if there is one and it is large enough.
  std::byte* next(std::size_t size) const {
    return count_ && size <= bytes_ ? places_[held_[count_ - 1]] : nullptr;
  }
  // Gives that one up, and returns the other rank's number for it.
  std::uint64_t hand_over() {
    const std::size_t number = held_[--count_];
    return number < kEach ? number + kEach : number - kEach;
  }
  std::byte* at(std::uint64_t number) const { return places_[number]; }
  void take(std::uint64_t number) { held_[count_++] = number; }

 private:
  std::size_t bytes_ = 0;
  std::uint8_t count_ = 0;
  std::array<std::uint8_t, 2 * kEach> held_{};
  std::array<std::byte*, 2 * kEach> places_{};
};

}  // namespace coterie::shm
