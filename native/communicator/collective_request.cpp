#include "communicator/collective_request.hpp"

namespace coterie {
namespace {

std::string list_of(auto&& values, auto in_words) {
  std::string words;
  for (const auto& each : values) words += (words.empty() ? "" : ", ") + in_words(each);
  return "[" + words + "]";
}

std::string numbers_in_words(auto values, bool sorted = false) {
  if (sorted) std::ranges::sort(values);
  return list_of(values, [](std::int64_t each) { return std::to_string(each); });
}

[[noreturn, gnu::noinline]] void refuse_out(const Array& out, const DType& dtype, const Dims& shape,
                                            int index) {
  require(out.dtype, "this rank gets a result, and needs an out for it");
  const std::string what = index < 0 ? "out" : "out[" + std::to_string(index) + "]";
  const std::string result = ", but the result is " + in_words(dtype.name, shape);
  if (out.dtype != &dtype) {
    throw BadArgument(BadArgument::kType, what + " has dtype " + out.dtype->name + result);
  }
  throw BadArgument(BadArgument::kValue, what + " is " + out.in_words() + result);
}

}  // namespace

void cut_rows(SmallVector<std::int64_t, 4>& counts, int ranks, std::int64_t length) {
  if (counts.empty()) {
    for (int i = 0; i < ranks; ++i) counts.push_back(length / ranks + (i < length % ranks));
    return;
  }
  require(std::ssize(counts) == ranks, "counts must have an entry for each rank");
  for (const std::int64_t count : counts) {
    require(0 <= count && count <= length, "counts must add up to the length of the axis");
    length -= count;
  }
  require(length == 0, "counts must add up to the length of the axis");
}

COTERIE_HOT void check_out(const Array& out, const DType& dtype, const Dims& shape, int index) {
  if (out.dtype != &dtype || out.shape != shape) refuse_out(out, dtype, shape, index);
}

COTERIE_HOT void CollectiveRequest::prepare(const Planner& planner) {
  using enum Kind;
  planner_ = &planner;
  flags = call.number_flags;
  summary.kind = call.kind, summary.op = call.op, summary.peer = call.peer;
  if (call.in) summary.set_array(call.in.dtype, call.in.shape);
  require(0 <= call.peer && call.peer < planner.size, "the root is no rank of this group");
  switch (call.kind) {
    case kAllReduce:
    case kReduce:
    case kScan:
      prepare_reduction();
      break;
    case kReduceScatter:
      call.ins.empty() ? prepare_reduction() : prepare_listed_reduction();
      break;
    case kAllReduceMany:
      prepare_many();
      break;
    case kAllGather:
    case kGather:
      prepare_rows();
      break;
    case kAllToAll:
      !call.in ? prepare_list() : prepare_rows();
      break;
    case kBroadcast:
      prepare_broadcast();
      break;
    case kScatter:
      call.ins.empty() ? prepare_scatter() : prepare_listed_scatter();
      break;
    case kShift:
      prepare_shift();
      break;
    case kExchange:
      prepare_exchange();
      break;
    case kBarrier:
      signature = Hash().add(static_cast<int>(kBarrier)).value();
      first.plan = planner.plan(Algorithm::kBarrier);
      receives_ = false;
      break;
    default:
      prepare_bytes();
  }
  if (!call.exact.empty()) add_exact_part();
  if (call.remark) [[unlikely]]
    signature = Hash().add(signature).add_bytes(call.remark).value();
  is_large |= std::max(input_size, call.out.size) >= kLargeCall;
}

std::string CollectiveRequest::text() const {
  using enum Kind;
  if (!words.empty()) return words;
  std::string input, counts;
  if (call.kind == kAllReduceMany) {
    input = list_of(call.ins, [](const Array& each) { return each.in_words(); });
  } else if (call.kind == kExchange) {
    input = "to=" + numbers_in_words(call.targets, true) +
            ", sources=" + numbers_in_words(call.sources, true);
  } else if (!call.descriptor.empty()) {
    input = descriptor::in_words(call.descriptor);
  } else if (call.in) {
    const bool transposes = call.kind == kAllToAll && call.axis != call.concat_axis;
    input = call.in.in_words(transposes ? call.concat_axis : -1);
    if (transposes || call.kind == kReduceScatter) counts = numbers_in_words(call.counts);
  }
  return in_words(summary, std::move(input), counts) + (call.remark ? call.remark : "");
}

COTERIE_HOT void CollectiveRequest::set_input(Part& part, const Array& array) {
  part.in = staging_.input(array);
  input_size += part.in_size = array.size;
}

void CollectiveRequest::add_scattered(Part& part, const Array& array) {
  part.in_blocks.push_back({reinterpret_cast<std::uintptr_t>(staging_.input(array)), array.size});
  input_size += array.size;
}

COTERIE_HOT void CollectiveRequest::expect_blocks(Part& part, std::size_t count, Outcome outcome) {
  part.out_blocks.resize(count);
  for (Extent& block : part.out_blocks) block = {};
  outcome_ = outcome;
  receives_ = count > 0;
}

void CollectiveRequest::add_exact_part() {
  Part& part = rest.emplace_back();
  part.role = Part::Role::kExact;
  part.plan = planner_->plan(Algorithm::kAllGather);
  part.in_blocks.push_back(
      {reinterpret_cast<std::uintptr_t>(call.exact.data()), call.exact.size()});
  part.out_blocks.resize(planner_->size);
}

std::byte* CollectiveRequest::place(Part& part) {
  if (part.role == Part::Role::kExact) return place_in_own(part, 1);
  if (outcome_ == Outcome::kRows) return placed_ = place_rows(part);
  if (outcome_ == Outcome::kDescribed) return placed_ = place_described(part);
  // Bytes fill an `out` from end to end. Apart, each block can be used as an array where it lies.
  if (!call.out) return placed_ = place_in_own(part, 64);
  std::size_t size = 0;
  for (Extent& block : part.out_blocks) block.offset = std::exchange(size, size + block.size);
  misfit_ = size != call.out.size;
  return placed_ = misfit_ ? place_in_own(part, 1) : call.out.data;
}

// Blocks go straight to their outs if all suit them, and if that overwrites no other array.
std::byte* CollectiveRequest::place_in_outs(Part& part, Regions& inputs) {
  const std::span<const Array> targets = outs();
  if (misfit_ || targets.empty() || !std::ranges::all_of(targets, &Array::is_dense)) {
    return place_in_own(part, 64);
  }
  for (std::size_t i = 0; i < targets.size(); ++i) inputs.push_back(region_of(targets[i], i + 1));
  if (inputs.size() > 1 && are_tangled(inputs)) return place_in_own(part, 64);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    part.out_blocks[i].offset = reinterpret_cast<std::uintptr_t>(targets[i].data);
  }
  return nullptr;
}

void CollectiveRequest::complete_outs() {
  if (misfit_ || !data_part().own) return;
  for (std::size_t i = 0; i < outs().size(); ++i) outs()[i].unpack(arrival(i).data);
}

std::byte* CollectiveRequest::place_in_own(Part& part, std::size_t spacing) {
  std::size_t size = 0;
  for (Extent& block : part.out_blocks) {
    block.offset = (size + spacing - 1) & -spacing;
    size = block.offset + block.size;
  }
  return (part.own = os::allocate(size)).get();
}

void CollectiveRequest::complete() {
  if (outcome_ == Outcome::kKnown) [[likely]]
    return staging_.finish();
  if (!receives_) return;
  if (outcome_ == Outcome::kOwnBlock) call.out.unpack(packed_[0]);
  if (outcome_ == Outcome::kMany) complete_many();
  if (outcome_ == Outcome::kRows && !ran_exact_part) complete_rows();
  if (outcome_ == Outcome::kDescribed) complete_outs();
}

CollectiveRequest::Arrival CollectiveRequest::arrival(std::size_t i) const {
  const Extent block = data_part().out_blocks[i];
  std::string_view described;
  if (!arrived_blocks.empty())
    described = {arrived.data() + arrived_blocks[i].offset, arrived_blocks[i].size};
  return {described,
          reinterpret_cast<std::byte*>(reinterpret_cast<std::uintptr_t>(placed_) + block.offset),
          block.size};
}

void CollectiveRequest::complain_of_misfit() const {
  std::string complaint = "out has another length than what arrived";
  if (const int rank = outcome_ == Outcome::kRows ? unexpected_rank() : -1; rank >= 0) {
    complaint = "rank " + std::to_string(rank) + " sent a block of length " +
                std::to_string(row_counts_[rank]) + ", but the output has room for " +
                std::to_string(expected_rows(rank));
  } else if (outcome_ == Outcome::kRows) {
    const Dims shape = joined_shape();
    complaint = "out is " + call.out.in_words() + ", but the result is " +
                in_words(call.out.dtype->name, shape);
    if (call.out.shape[call.concat_axis] > shape[call.concat_axis]) {
      complaint += "; with return_counts=True it may be larger";
    }
  } else if (outcome_ == Outcome::kDescribed) {
    std::size_t i = 0;
    while (i + 1 < outs().size() && descriptor::describes(arrival(i).descriptor, outs()[i])) ++i;
    const int index = call.kind == Kind::kExchange ? call.sources[i] : i;
    complaint = (call.out ? "out" : "out[" + std::to_string(index) + "]") + " is " +
                outs()[i].in_words() + ", but what arrived is " +
                descriptor::in_words(arrival(i).descriptor);
  }
  throw BadArgument(BadArgument::kValue, complaint);
}

}  // namespace coterie
