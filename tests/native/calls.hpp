// What Python would provide: a group, its plans, and the arguments of calls.
#pragma once

#include <cstdio>

#include "communicator/communicator.hpp"
#include "communicator/world.hpp"

#define CHECK(condition) \
  ((condition)           \
       ? void()          \
       : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()))

namespace coterie::testing {

constexpr std::uint64_t kGroup = 1, kWindow = 2;

inline std::shared_ptr<Membership> whole_group(ControlPlane& control) {
  std::vector<int> ranks;
  for (int rank = 0; rank < control.size(); ++rank) ranks.push_back(rank);
  std::lock_guard lock(control.mutex);
  control.health(kGroup)->members = ranks;
  return std::make_shared<Membership>(control.health(kGroup), ranks, control.rank());
}

// An all_reduce in which each rank reads all others, and a broadcast from rank 1.
inline Plan write_plan(Algorithm algorithm, int rank, int size) {
  using enum Step::Verb;
  std::vector<int> peers;
  std::vector<Source> everyone;
  for (int member = 0; member < size; ++member) {
    everyone.push_back({member == rank ? -1 : member, {kIn, 0}});
    if (member != rank) peers.push_back(member);
  }
  if (algorithm == Algorithm::kEveryoneReduces) {
    return {{{kCopy, 0, {kIn, 0}, false, false, {{-1, {kIn, 0}}}, peers},
             {kReduce, 1, {kOut, 0}, true, false, everyone}},
            true};
  }
  if (algorithm == Algorithm::kSharedSlices) {
    return {{{kOffer, 0, {kIn, -1}, false, false, {}, peers},
             {kMeet, 1, {kOut, rank}, false, false, everyone}}};
  }
  CHECK(algorithm == Algorithm::kBroadcast && rank != 1);
  Plan plan;
  for (const Buffer buffer : {kDescriptorsOut, kOut}) {
    plan.steps.push_back({kLearn, 0, {buffer, 0}, false, false, {{1}}});
    plan.steps.push_back({kPlace, 0, {buffer, 0}});
    plan.steps.push_back({kCopy, 0, {buffer, 0}, true, false, {{1}}});
  }
  return plan;
}

// So little room that slots, pair buffers and the ring are used again all the time.
constexpr Collectives::Needs kNeeds{{8, 32768, 512}, {4096, 4096, 1}};

inline std::shared_ptr<Planner> planner_for(int rank, int size, bool may_meet) {
  return std::make_shared<Planner>(
      rank, size, kNeeds, size, may_meet,
      std::vector<Planner::Choice>{{0, Algorithm::kEveryoneReduces}},
      [=](Algorithm algorithm, std::span<const int>) { return write_plan(algorithm, rank, size); });
}

inline Array vector_of(Type type, std::span<std::byte> bytes) {
  Array array;
  array.data = bytes.data(), array.dtype = &DType::of(type), array.size = bytes.size();
  array.shape.push_back(bytes.size() / array.dtype->itemsize);
  return array;
}

// Of 32-bit integers.
inline std::unique_ptr<CollectiveRequest> sum(const Planner& planner, std::span<std::byte> in,
                                              std::span<std::byte> out) {
  auto request = std::make_unique<CollectiveRequest>();
  request->call.kind = Kind::kAllReduce;
  request->call.in = vector_of(Type::kInt32, in), request->call.out = vector_of(Type::kInt32, out);
  request->prepare(planner);
  return request;
}

// Of bytes. A receive with no `data` finds its own memory.
inline std::unique_ptr<MessageRequest> message(Kind kind, int peer, std::optional<std::int64_t> tag,
                                               std::span<std::byte> data,
                                               bool synchronous = false) {
  auto request = std::make_unique<MessageRequest>();
  Call& call = request->call;
  call.kind = kind, call.peer = peer, call.synchronous = synchronous;
  call.tag = tag.value_or(0), call.any_tag = !tag;
  if (data.data()) (kind == Kind::kSend ? call.in : call.out) = vector_of(Type::kUInt8, data);
  request->prepare(3);
  return request;
}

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
