// Plans and recipes, as Python makes them. coterie/_plans/steps.py says what the steps mean.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "kernels/reduction.hpp"

namespace coterie {

enum Buffer : std::uint8_t { kIn, kOut, kFormIn, kFormOut, kBuffers };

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

// A block's place in its buffer, in bytes.
struct Extent {
  std::size_t offset, size;
};

// What a call does if its output is its input. Any other overlap is always undone by a copy.
enum class Aliasing : std::uint8_t { kCopyFirst, kOverwrites, kLeavesAlone };

// Everything about a call but its memory: what Python works out once for each set of arguments.
struct Recipe {
  enum class Action : std::uint8_t { kCollective, kSend, kReceive, kProbe, kOneSided };
  static constexpr int kTallies = 32;

  Action action = Action::kCollective;
  int stats = 0;              // its row in the statistics
  std::string text;           // the call in words
  std::string forms;          // the kFormIn buffer: descriptions of arrays, for their receivers
  std::string expected_form;  // how an arriving one goes on after its first byte, which is free

  std::uint64_t signature = 0;
  std::uint32_t form = 0;
  // Flags of engine/agreed_form.hpp. A later part with any runs only if they call for it.
  std::uint32_t number_flags = 0;
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<const Plan> shared_plan;  // tried first by a rank whose arrays are shared
  Reduction reduction;
  // A block travels in about `pieces` chunks, within these bounds. All are powers of two.
  std::size_t least_chunk = 0, most_chunk = 0, pieces = 1;
  std::array<std::vector<Extent>, kBuffers> blocks;
  std::vector<Extent> shared_blocks;  // of the output, in `shared_plan`
  bool learns = false;                // the lengths of its output's blocks arrive during the call
  bool loose = false;                 // the output may be larger than they need
  std::size_t spacing = 1;            // each begins at a multiple of this
  bool balanced = false;              // a result other than zero means that the ranks disagree
  Aliasing aliasing = Aliasing::kCopyFirst;

  int member = -1;  // of a message; -1 is anyone
  std::int64_t tag = 0;
  bool any_tag = false;

  bool expects(std::string_view arrived) const {
    return !arrived.empty() && arrived.substr(1).starts_with(expected_form);
  }
};

}  // namespace coterie
