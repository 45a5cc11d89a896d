// What Python would prepare: a group, recipes with their plans, and tasks.
#pragma once

#include <cstdio>

#include "engine/roster.hpp"
#include "onesided/agency.hpp"

#define CHECK(condition) \
  ((condition)           \
       ? void()          \
       : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()))

namespace coterie::testing {

constexpr std::uint64_t kGroup = 1, kWindow = 2, kSignature = 3;

inline std::shared_ptr<Roster> whole_group(Node& node) {
  std::vector<int> ranks;
  for (int rank = 0; rank < node.size(); ++rank) ranks.push_back(rank);
  std::lock_guard lock(node.mutex);
  node.ledger(kGroup)->members = ranks;
  return std::make_shared<Roster>(node.ledger(kGroup), ranks, node.rank());
}

// Of 32-bit integers. Its only output block is as long as its only input block.
inline Recipe collective(std::vector<Step> steps, std::size_t size) {
  Recipe recipe;
  recipe.signature = kSignature;
  recipe.plan = std::make_shared<Plan>(Plan{std::move(steps)});
  recipe.reduction = Reduction(Type::kInt32, Op::kSum, 1);
  recipe.least_chunk = recipe.most_chunk = 1024;
  recipe.blocks[kIn] = recipe.blocks[kOut] = {{0, size}};
  return recipe;
}

// Every rank sends its input to all, and folds all inputs.
inline Recipe all_reduce(const Roster& roster, std::size_t size) {
  Step send{Step::Verb::kCopy, 0, {kIn, 0}, false, false, {{-1, {kIn, 0}}}};
  Step fold{Step::Verb::kFold, 1, {kOut, 0}, true};
  for (int member = 0; member < roster.size(); ++member) {
    fold.sources.push_back({member == roster.member ? -1 : member, {kIn, 0}});
    if (member != roster.member) send.to.push_back(member);
  }
  return collective({send, fold}, size);
}

inline Recipe message(Recipe::Action action, int member, std::int64_t tag) {
  Recipe recipe;
  recipe.action = action, recipe.member = member, recipe.tag = tag, recipe.forms = "form";
  return recipe;
}

// A task that keeps its recipe.
struct Job : Task {
  Job(Recipe how, std::span<const std::byte> in, std::span<std::byte> out) : own(std::move(how)) {
    lead = &own;
    parts[0].recipe = &own;
    parts[0].in = in.data(), parts[0].in_size = in.size();
    parts[0].out = out.data(), parts[0].out_size = out.size();
  }
  const Recipe own;
};

// A read or write of `local`, at an offset in 32-bit elements.
inline std::shared_ptr<onesided::Transfer> transfer(const std::shared_ptr<Roster>& roster,
                                                    int member, onesided::Verb verb,
                                                    std::span<std::byte> local,
                                                    std::int64_t offset) {
  auto batch = std::make_shared<onesided::Batch>();
  batch->arrays = {{local, verb == onesided::Verb::kRead}};
  batch->descriptors = {{verb, Op::kSum, false, 0, 0, offset, std::ssize(local) / 4}};
  auto call = std::make_shared<onesided::Transfer>(roster, "a transfer", member);
  call->batch = std::move(batch);
  return call;
}

}  // namespace coterie::testing
