// Plans, as Python writes them. coterie/_plans/steps.py says what the steps mean.
#pragma once

#include <cstdint>
#include <vector>

namespace coterie {

enum Buffer : std::uint8_t { kIn, kOut, kHeld, kDescriptorsIn, kDescriptorsOut, kBuffers };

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
  enum class Verb : std::uint8_t {
    kCopy,
    kReduce,
    kSignal,
    kWait,
    kLearn,
    kPlace,
    kOffer,
    kMeet,
    kPack,
    kUnpack
  };

  Verb verb;
  std::size_t lag;
  Block block;  // gives the length, and takes the result if `writes`
  bool writes;
  bool partial;
  std::vector<Source> sources;
  std::vector<int> to;
};

struct Phase {
  enum class When : std::uint8_t { kAlways, kSmall, kLarge };

  When when;
  std::vector<Step> steps;
};

struct Plan {
  std::vector<Step> steps;  // of its first phase
  bool is_swap = false;     // it only sends its whole input, and reduces that with what arrives
  std::vector<Phase> later_phases;
  std::size_t held = 0;          // blocks
  std::size_t lap = -1;          // bytes of the ring that are enough for it
  std::size_t most_bundled = 0;  // bytes of an input block
};

// A block travels in about `pieces` chunks of `least` to `most` bytes. All are powers of two.
struct Chunking {
  std::size_t least, most, pieces;
};

}  // namespace coterie
