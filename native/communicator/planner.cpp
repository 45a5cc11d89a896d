#include "communicator/planner.hpp"

namespace coterie {
namespace {

constexpr std::size_t kMostExchanges = 1024;

}  // namespace

Planner::Planner(int own_rank, int ranks, Collectives::Needs what, int slice_count, bool meets,
                 std::vector<Choice> choices, Writer writer)
    : rank(own_rank),
      size(ranks),
      needs(what),
      slices(slice_count),
      may_meet(meets),
      choices_(std::move(choices)),
      writer_(std::move(writer)) {
  using enum Algorithm;
  int count = 0;
  for (int i = 0; i < kAlgorithms; ++i) {
    const auto algorithm = static_cast<Algorithm>(i);
    first_slots_[i] = count;
    count += algorithm < kFunnel ? 2 : algorithm < kShift ? size : 2 * size + 1;
  }
  plans_ = std::vector<std::atomic<const Plan*>>(count);
}

Planner::~Planner() {
  for (const Plan* plan : plans_) delete plan;
}

// No lock is held meanwhile, since the writer may wait for the GIL. Two threads may both write it.
const Plan* Planner::write(Algorithm algorithm, int argument) const {
  auto plan = std::make_unique<const Plan>(writer_(algorithm, {&argument, 1}));
  const Plan* known = nullptr;
  return slot(algorithm, argument).compare_exchange_strong(known, plan.get()) ? plan.release()
                                                                              : known;
}

std::shared_ptr<const Plan> Planner::exchange(std::span<const int> targets,
                                              std::span<const int> sources) const {
  Key key;
  key.push_back(targets.size()), key.append(targets), key.append(sources);
  std::unique_lock lock(journal::calls.lock);
  if (const auto found = exchanges_.find(key); found != exchanges_.end()) return found->second;
  lock.unlock();
  const auto plan = std::make_shared<const Plan>(writer_(Algorithm::kExchange, key));
  decltype(exchanges_) old;  // freed after the lock is let go
  lock.lock();
  if (exchanges_.size() == kMostExchanges) old.swap(exchanges_);
  exchanges_.emplace(key, plan);
  lock.unlock();
  return plan;
}

}  // namespace coterie
