// The collectives whose blocks describe themselves, and those on plain bytes.
#include "communicator/collective_request.hpp"
#include "engine/agreed_flags.hpp"

namespace coterie {
namespace {

Hash hash_of(Kind kind, std::uint64_t options = 0) {
  return Hash().add(static_cast<std::uint64_t>(kind) | options << 8);
}

}  // namespace

COTERIE_HOT void CollectiveRequest::describe(const Array& array) {
  const std::size_t start = sent.size();
  call.descriptor.empty() ? descriptor::append(sent, array) : sent.append(call.descriptor);
  sent_blocks.push_back({start, sent.size() - start});
  const std::size_t longest = std::min(Messages::kLongestDescriptor, planner_->needs.chunking.most);
  if (sent.size() - start <= longest) return;
  throw BadArgument(BadArgument::kValue, "this dtype takes over " + std::to_string(longest) +
                                             " bytes to describe, which is too many");
}

// Any rank that passes an array must pass one like the root's.
COTERIE_HOT void CollectiveRequest::agree_on_root() {
  signature = hash_of(call.kind, call.peer).value();
  require(call.in || call.peer != planner_->rank, "the root must give an array");
  if (!call.in && call.descriptor.empty()) return;
  describe(call.in);
  flags |= agreed_flags::of_hash(Hash().add_bytes(std::string_view(sent).substr(1)).value());
}

std::span<const Array> CollectiveRequest::outs() const {
  return call.out ? std::span(&call.out, 1) : call.outs;
}

void CollectiveRequest::expect_described(Part& part, std::size_t count) {
  expect_blocks(part, count, Outcome::kDescribed);
  arrived_blocks = part.out_blocks;
  for (const Array& out : call.outs) is_large |= out.size >= kLargeCall;
}

void CollectiveRequest::prepare_broadcast() {
  const Array &in = call.in, &out = call.out;
  agree_on_root();
  first.plan = planner_->plan(Algorithm::kBroadcast, call.peer);
  const bool is_root = call.peer == planner_->rank;
  if (is_root || (in && out)) check_out(out, *in.dtype, in.shape);
  if (!is_root) return expect_described(first, 1);
  set_input(first, in);
  first.aliasing = Aliasing::kLeavesAlone;
  first.out = staging_.output(out), first.out_size = in.size;
  first.in_blocks.push_back({0, in.size}), first.out_blocks.push_back({0, in.size});
}

void CollectiveRequest::prepare_scatter() {
  const Array& in = call.in;
  agree_on_root();
  first.plan = planner_->plan(Algorithm::kScatter, call.peer);
  expect_described(first, 1);
  if (call.peer != planner_->rank) return;
  require(in.ndim() > 0, "scatter cuts axis 0, and a scalar has none");
  cut_rows(call.counts, planner_->size, in.shape[0]);
  set_input(first, in);
  sent.clear(), sent_blocks.clear();
  Array block = in;
  std::size_t offset = 0;
  for (const std::size_t row = in.row_size(); const std::int64_t count : call.counts) {
    block.shape[0] = count;
    describe(block);
    first.in_blocks.push_back({std::exchange(offset, offset + count * row), count * row});
  }
  if (call.out.is_dense()) first.out = call.out.data, first.out_size = call.out.size;
}

void CollectiveRequest::prepare_listed_scatter() {
  require(call.peer == planner_->rank && std::ssize(call.ins) == planner_->size,
          "the root, and no other rank, gives a block for each rank");
  signature = hash_of(call.kind, call.peer).value();
  first.plan = planner_->plan(Algorithm::kScatter, call.peer);
  for (const Array& in : call.ins) describe(in), add_scattered(first, in);
  expect_described(first, 1);
}

void CollectiveRequest::prepare_shift() {
  const std::int64_t size = planner_->size, by = std::clamp(call.by, -size, size);
  const auto exists = [&](std::int64_t rank) {
    return call.periodic || (0 <= rank && rank < size);
  };
  summary.number = call.by, summary.flag = call.periodic;
  signature = hash_of(call.kind, call.periodic).add(call.by).value();
  first.plan = call.periodic ? planner_->plan(Algorithm::kRotate, (call.by % size + size) % size)
                             : planner_->plan(Algorithm::kShift, by + size);
  const bool sends = exists(planner_->rank + by);
  require(call.in || !sends, "this rank has a neighbour to send to, and needs an array");
  if (call.in) describe(call.in);
  if (sends) set_input(first, call.in), first.in_blocks.push_back({0, call.in.size});
  expect_described(first, exists(planner_->rank - by));
  if (receives_ && call.out.is_dense()) first.out = call.out.data, first.out_size = call.out.size;
}

void CollectiveRequest::prepare_list() {
  const std::size_t size = planner_->size;
  require(call.ins.size() == size && (call.outs.empty() || call.outs.size() == size),
          "all_to_all needs an array for each rank");
  signature = hash_of(call.kind, -1).value();
  first.plan = planner_->plan(Algorithm::kAllToAll, true);
  for (const Array& in : call.ins) describe(in), add_scattered(first, in);
  expect_described(first, size);
}

// A checksum of the edges goes first. It is zero only if both ends of each have listed it.
void CollectiveRequest::prepare_exchange() {
  const int rank = planner_->rank;
  require(call.ins.size() == call.targets.size() &&
              (call.outs.empty() || call.outs.size() == call.sources.size()),
          "exchange needs an array for each target, and for each source if for any");
  for (const auto* ranks : {&call.targets, &call.sources}) {
    for (const int each : *ranks)
      require(0 <= each && each < planner_->size, "there is no such rank");
  }
  if (std::ranges::count(call.targets, rank) != std::ranges::count(call.sources, rank)) {
    throw BadArgument(BadArgument::kValue,
                      "rank " + std::to_string(rank) +
                          " must list itself as both a destination and a source, or neither");
  }
  summary.number = call.targets.size();
  signature = hash_of(call.kind).value();
  checksum_ = 0;
  for (const int to : call.targets) checksum_ += Hash().add(rank).add(to).add(0).value();
  for (const int from : call.sources) checksum_ -= Hash().add(from).add(rank).add(0).value();
  static const Reduction sum(Type::kUInt64, Op::kSum, 1);
  first.role = Part::Role::kChecksum;
  first.reduction = sum, first.aliasing = Aliasing::kOverwrites;
  first.in = first.out = reinterpret_cast<std::byte*>(&checksum_);
  plan_all_reduce(first, sizeof checksum_);

  Part& part = rest.emplace_back();
  data_part_ = 1;
  part.plan = (exchange_plan_ = planner_->exchange(call.targets, call.sources)).get();
  for (const Array& in : call.ins) describe(in), add_scattered(part, in);
  expect_described(part, call.sources.size());
}

std::byte* CollectiveRequest::place_described(Part& part) {
  for (std::size_t i = 0; i < outs().size(); ++i) {
    const Array& out = outs()[i];
    misfit_ |=
        part.out_blocks[i].size != out.size || !descriptor::describes(arrival(i).descriptor, out);
  }
  // The executor has taken care of a single input.
  Regions inputs;
  for (std::size_t i = 0; i < call.ins.size(); ++i) {
    inputs.push_back({part.in_blocks[i].offset, part.in_blocks[i].size, 0});
  }
  return place_in_outs(part, inputs);
}

// A block that lies in its place in `out` is not copied. No other may overlap that.
void CollectiveRequest::prepare_bytes() {
  using enum Kind;
  const Planner& planner = *planner_;
  const bool is_root = call.peer == planner.rank;
  const auto give = [&](std::span<const Array> blocks, std::size_t count) {
    require(blocks.size() == count && (count == 0 || blocks[0]), "a rank has no block of bytes");
    for (const Array& block : blocks) add_scattered(first, block);
  };
  const auto spread = [&](Algorithm algorithm, std::span<const Array> blocks, std::size_t count) {
    first.plan = planner.plan(algorithm, call.peer);
    arrived_blocks.push_back({});
    if (!is_root) return;
    give(blocks, count);
    descriptor::append_object(sent);
    while (sent_blocks.size() < count) sent_blocks.push_back({0, sent.size()});
  };
  require(call.out.is_dense(), "bytes need a contiguous out");
  signature = hash_of(call.kind, call.peer).value();
  std::size_t expected = planner.size;
  if (call.kind == kAllGatherObject || call.kind == kSplit) {
    first.plan = planner.plan(Algorithm::kAllGather), give({&call.in, 1}, 1);
  } else if (call.kind == kGatherObject) {
    first.plan = planner.plan(Algorithm::kGather, call.peer), give({&call.in, 1}, 1);
    if (!is_root) expected = 0;
  } else if (call.kind == kAllToAllObject) {
    first.plan = planner.plan(Algorithm::kAllToAll, false), give(call.ins, planner.size);
  } else if (call.kind == kScatterObject) {
    spread(Algorithm::kScatter, call.ins, planner.size), expected = 1;
  } else {
    require(call.kind == kBroadcastObject, "this is no collective");
    spread(Algorithm::kBroadcast, {&call.in, 1}, 1), expected = !is_root;
  }
  expect_blocks(first, expected, Outcome::kBytes);
  // The root of a broadcast "receives" its own block where it lies.
  if (call.kind == kBroadcastObject && is_root) first.out_blocks = first.in_blocks;
  summary.dtype = nullptr;
}

}  // namespace coterie
