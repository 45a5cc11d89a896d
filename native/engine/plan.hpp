// Plans, as Python writes them. coterie/_plans/steps.py says what the steps mean.
#pragma once

#include <cstdint>
#include <vector>

namespace coterie {

enum Buffer : std::uint8_t { kIn, kOut, kDescriptorsIn, kDescriptorsOut, kBuffers };

struct Block {
  Buffer buffer;
  int index;
};

struct Source {
  int member;  // whose next message, or -1 for `block`
  Block block;
  bool partial;
  bool keep;
};

struct Step {
  enum class Verb : std::uint8_t { kCopy, kReduce, kSignal, kWait, kLearn, kPlace, kOffer, kMeet };

  Verb verb;
  std::size_t lag;
  Block block;  // gives the length, and takes the result if `writes`
  bool writes;
  bool partial;
  std::vector<Source> sources;
  std::vector<int> to;
};

struct Plan {
  std::vector<Step> steps;
  bool is_swap = false;  // it only sends its whole input, and reduces that with what arrives
};

// A block travels in about `pieces` chunks of `least` to `most` bytes. All are powers of two.
struct Chunking {
  std::size_t least, most, pieces;
};

}  // namespace coterie
