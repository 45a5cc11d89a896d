// One rank's plans for one topology. Groups that are alike share them.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "engine/collectives.hpp"

namespace coterie {

// As in coterie/_plans/planner.py.
enum class Algorithm : std::uint8_t {
  kBarrier,
  kEveryoneReduces,
  kAllReduceTree,
  kAllReduceSlices,
  kSharedSlices,
  kReduceScatter,
  kAllGather,
  // These take an argument: whether blocks are described, whether it is exclusive, or the root.
  kAllToAll,
  kScan,
  kFunnel,
  kReduceSlices,
  kGather,
  kScatter,
  kBroadcast,
  // These take the distance, from 0 for the first and from -size for the second.
  kRotate,
  kShift,
  // It takes the number of targets, the targets, and the sources.
  kExchange,
};

// A plan is written when it is first needed, and kept whatever lengths, counts and tags come.
class Planner {
 public:
  using Writer = std::function<Plan(Algorithm, std::span<const int> arguments)>;
  // The all_reduce to use from this many bytes up.
  struct Choice {
    std::size_t least;
    Algorithm algorithm;
  };

  Planner(int rank, int size, Collectives::Needs needs, int slices, bool may_meet,
          std::vector<Choice> choices, Writer writer);
  Planner(const Planner&) = delete;
  ~Planner();

  Algorithm all_reduce_for(std::size_t bytes) const {
    const Choice* choice = choices_.data() + choices_.size() - 1;
    while (bytes < choice->least) --choice;
    return choice->algorithm;
  }
  // These live as long as the planner. Any thread may ask.
  const Plan* plan(Algorithm algorithm, int argument = 0) const {
    const Plan* const known = slot(algorithm, argument).load(std::memory_order_acquire);
    return known ? known : write(algorithm, argument);
  }
  // A program may keep changing its neighbours, so only so many of these are kept.
  std::shared_ptr<const Plan> exchange(std::span<const int> targets,
                                       std::span<const int> sources) const;

  const int rank, size;
  const Collectives::Needs needs;
  const int slices;     // that a large all_reduce or reduce is cut into
  const bool may_meet;  // whether shared arrays are reduced in place
  // For adapters. Unless it is empty, data crosses a network in the clear, and so whatever is to be
  // unpickled must be signed with it.
  std::string signing_key;

 private:
  static constexpr int kAlgorithms = static_cast<int>(Algorithm::kExchange);
  using Key = SmallVector<int, 8>;
  struct Less {
    bool operator()(const Key& a, const Key& b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };

  std::atomic<const Plan*>& slot(Algorithm algorithm, int argument) const {
    return plans_[first_slots_[static_cast<int>(algorithm)] + argument];
  }
  [[gnu::noinline]] const Plan* write(Algorithm algorithm, int argument) const;

  const std::vector<Choice> choices_;
  const Writer writer_;
  int first_slots_[kAlgorithms];
  mutable std::vector<std::atomic<const Plan*>> plans_;
  mutable std::map<Key, std::shared_ptr<const Plan>, Less> exchanges_;  // under the journal's lock
};

}  // namespace coterie
