// What Python would prepare: a group, recipes with their plans, and tasks.
#pragma once

#include <cstdio>

#include "engine/membership.hpp"
#include "rma/rma_engine.hpp"

#define CHECK(condition) \
  ((condition)           \
       ? void()          \
       : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()))

namespace coterie::testing {

constexpr std::uint64_t kGroup = 1, kWindow = 2, kSignature = 3;

inline std::shared_ptr<Membership> whole_group(ControlPlane& control) {
  std::vector<int> ranks;
  for (int rank = 0; rank < control.size(); ++rank) ranks.push_back(rank);
  std::lock_guard lock(control.mutex);
  control.health(kGroup)->members = ranks;
  return std::make_shared<Membership>(control.health(kGroup), ranks, control.rank());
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

// Every rank sends its input to all, and reduces all inputs.
inline Recipe all_reduce(const Membership& membership, std::size_t size) {
  Step send{Step::Verb::kCopy, 0, {kIn, 0}, false, false, {{-1, {kIn, 0}}}};
  Step reduce{Step::Verb::kReduce, 1, {kOut, 0}, true};
  for (int member = 0; member < membership.size(); ++member) {
    reduce.sources.push_back({member == membership.member ? -1 : member, {kIn, 0}});
    if (member != membership.member) send.to.push_back(member);
  }
  return collective({send, reduce}, size);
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
inline std::shared_ptr<rma::Transfer> transfer(const std::shared_ptr<Membership>& membership,
                                               int member, rma::Verb verb,
                                               std::span<std::byte> local, std::int64_t offset) {
  auto batch = std::make_shared<rma::Batch>();
  batch->arrays = {{local, verb == rma::Verb::kRead}};
  batch->descriptors = {{verb, Op::kSum, false, 0, 0, offset, std::ssize(local) / 4}};
  auto call = std::make_shared<rma::Transfer>(membership, "a transfer", member);
  call->batch = std::move(batch);
  return call;
}

}  // namespace coterie::testing
