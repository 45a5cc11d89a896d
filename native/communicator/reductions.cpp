// all_reduce, all_reduce_many, reduce, reduce_scatter and scan.
#include "communicator/collective_request.hpp"
#include "engine/agreed_flags.hpp"

namespace coterie {
namespace {

// Above this, packing an array with others would cost more than the messages that it saves.
constexpr std::size_t kLargestFused = 64 << 10;
// As in coterie/_plans/topology.py.
constexpr int kMostDirect = 8;
constexpr std::size_t kOps = std::size(kOpNames);

bool is_bitwise(ReduceOp op) { return ReduceOp::kBitAnd <= op && op <= ReduceOp::kBitXor; }

// What to do instead, if an op has no meaning for a type.
const char* objection(ReduceOp op, Type type) {
  using enum ReduceOp;
  const bool is_whole = type <= Type::kUInt64, is_complex = type >= Type::kComplex64;
  if (type == Type::kBool && op == kSum) {
    return "use op='any' for a logical or, or x.astype(int) to count";
  }
  if (op == kAverage && is_whole) {
    return "use x.astype(float) for a fraction, or op='sum' and // to round down";
  }
  if (is_complex && (op == kMin || op == kMax)) {
    return "complex numbers have no order; reduce abs(x) or x.real";
  }
  if (is_complex && (op == kAny || op == kAll)) return "reduce x != 0";
  if (is_bitwise(op) && !is_whole) return "use x.view with an integer dtype to combine its bits";
  return nullptr;
}

const auto kernels = [] {
  std::array<std::array<std::optional<Reduction>, kOps>, DType::kNumeric> all;
  for (std::size_t type = 0; type < DType::kNumeric; ++type) {
    for (std::size_t op = 0; op < kOps; ++op) {
      if (objection(ReduceOp(op), Type(type))) continue;
      const bool divides = ReduceOp(op) == ReduceOp::kAverage;
      all[type][op].emplace(Type(type), divides ? Op::kSum : Op(op), divides ? 2 : 1);
    }
  }
  return all;
}();

void set_kernel(Part& part, ReduceOp op, const DType& dtype, int ranks) {
  if (!dtype.is_numeric() || !kernels[dtype.number][std::size_t(op)]) [[unlikely]]
    check_op(op, dtype);
  if (op == ReduceOp::kAverage && ranks == 1) op = ReduceOp::kSum;
  part.reduction = kernels[dtype.number][std::size_t(op)]->divided_by(ranks);
  part.aliasing = Aliasing::kOverwrites;
}

// Python's ints and floats travel as these, and one rank may have either where another has the
// other.
bool carries_numbers(const DType& dtype) {
  return dtype.is(Type::kInt64) || dtype.is(Type::kFloat64);
}

void add_shape(Hash& hash, const Array& array) {
  hash.add(array.ndim());
  for (const std::int64_t length : array.shape) hash.add(length);
}

}  // namespace

void check_op(ReduceOp op, const DType& dtype) {
  std::string advice;
  if (!dtype.is_numeric()) {
    advice = "convert it with astype to one of bool";
    for (std::size_t i = 1; i < DType::kNumeric; ++i) advice += ", " + DType::of(Type(i)).name;
  } else if (const char* const found = objection(op, dtype.type())) {
    advice = found;
  } else {
    return;
  }
  throw BadArgument(BadArgument::kType, "op='" + std::string(kOpNames[std::size_t(op)]) +
                                            "' is not defined for " + dtype.name + ": " + advice);
}

COTERIE_HOT void CollectiveRequest::plan_all_reduce(Part& part, std::size_t size) {
  const Planner& planner = *planner_;
  const Algorithm algorithm = planner.all_reduce_for(size);
  part.plan = planner.plan(algorithm);
  part.in_size = part.out_size = size;
  if (algorithm == Algorithm::kAllReduceSlices) {
    slice_evenly(size, planner.slices, part.in_blocks);
    part.out_blocks = part.in_blocks;
  } else {
    part.in_blocks.push_back({0, size}), part.out_blocks.push_back({0, size});
  }
  // A rank learns that another's arrays aren't shared from a message, which a tree may not bring.
  if (size >= kLeastLent && planner.may_meet && algorithm != Algorithm::kAllReduceTree) {
    part.shared_plan = planner.plan(Algorithm::kSharedSlices);
  }
}

COTERIE_HOT void CollectiveRequest::prepare_reduction() {
  const Planner& planner = *planner_;
  const Array &in = call.in, &out = call.out;
  require(in.dtype, "a reduction needs an array");
  Part& part = first;
  set_kernel(part, call.op, *in.dtype, planner.size);
  Hash agreed;
  agreed.add(std::uint64_t(call.kind) | std::uint64_t(call.op) << 8 |
             std::uint64_t(call.exclusive) << 16 | std::uint64_t(call.peer) << 32);
  add_shape(agreed, in);
  carries_numbers(*in.dtype) ? void(flags |= agreed_flags::of_hash(in.dtype->hash))
                             : void(agreed.add(in.dtype->hash));

  if (call.kind == Kind::kAllReduce) [[likely]] {
    plan_all_reduce(part, in.size);
  } else if (call.kind == Kind::kReduceScatter) {
    require(in.ndim() > 0, "reduce_scatter cuts axis 0, and a scalar has none");
    cut_rows(call.counts, planner.size, in.shape[0]);
    part.plan = planner.plan(Algorithm::kReduceScatter);
    part.aliasing = Aliasing::kCopyFirst;
    std::size_t offset = 0;
    for (const std::size_t row = in.row_size(); const std::int64_t count : call.counts) {
      agreed.add(count);
      part.in_blocks.push_back({std::exchange(offset, offset + count * row), count * row});
    }
    part.out_blocks.push_back({0, part.in_blocks[planner.rank].size});
  } else {
    const bool scans = call.kind == Kind::kScan;
    const bool sliced = !scans && planner.all_reduce_for(in.size) == Algorithm::kAllReduceSlices;
    part.plan =
        scans ? planner.plan(Algorithm::kScan, summary.flag = call.exclusive)
              : planner.plan(sliced ? Algorithm::kReduceSlices : Algorithm::kFunnel, call.peer);
    sliced ? slice_evenly(in.size, planner.slices, part.in_blocks)
           : part.in_blocks.push_back({0, in.size});
    part.out_blocks = part.in_blocks;
    receives_ = scans ? planner.rank > 0 || !call.exclusive : planner.rank == call.peer;
  }
  signature = agreed.value();

  if (call.kind == Kind::kReduceScatter) {
    Dims shape = in.shape;
    shape[0] = call.counts[planner.rank];
    check_out(out, *in.dtype, shape);
  } else if (out || receives_) {  // one that won't be written is checked all the same
    check_out(out, *in.dtype, in.shape);
  }
  set_input(part, in);
  if (receives_) part.out = staging_.output(out), part.out_size = out.size;
  if (call.kind == Kind::kReduceScatter && call.ins.empty()) reduce_whole_if_small();
}

// A small reduce_scatter of many ranks is an all_reduce, which has far fewer messages.
void CollectiveRequest::reduce_whole_if_small() {
  Part& part = first;
  if (planner_->size <= kMostDirect) return;
  std::size_t size = 0;
  for (const Extent& block : part.in_blocks) size += block.size;
  if (planner_->all_reduce_for(size) != Algorithm::kAllReduceTree) return;
  std::byte* const whole = staging_.scratch(size);
  std::byte* next = whole;
  for (int rank = 0; const Extent& block : part.in_blocks) {
    if (rank++ == planner_->rank) packed_.push_back(next);
    const auto base = reinterpret_cast<std::uintptr_t>(part.in);
    copy_bytes(next, reinterpret_cast<const std::byte*>(base + block.offset), block.size);
    next += block.size;
  }
  part.in = part.out = whole, part.aliasing = Aliasing::kOverwrites;
  part.in_blocks.clear(), part.out_blocks.clear();
  plan_all_reduce(part, size);
  outcome_ = Outcome::kOwnBlock;
}

// It is the reduce_scatter of the blocks joined, each of which stays where it is.
void CollectiveRequest::prepare_listed_reduction() {
  require(std::ssize(call.ins) == planner_->size, "reduce_scatter needs a block for each rank");
  call.in.dtype = call.ins[0].dtype;
  call.in.shape.push_back(0);
  for (const Array& block : call.ins) {
    require(block.dtype == call.in.dtype && block.ndim() == 1, "the blocks must have one dtype");
    call.counts.push_back(block.shape[0]), call.in.shape[0] += block.shape[0];
  }
  summary.set_array(call.in.dtype, call.in.shape);
  prepare_reduction();
  for (std::size_t i = 0; i < call.ins.size(); ++i) {
    const Array& block = call.ins[i];
    Region both[] = {region_of(block, 0), region_of(call.out, 1)};
    const std::byte* data = are_tangled(both) ? staging_.copy_of(block) : staging_.input(block);
    first.in_blocks[i].offset = reinterpret_cast<std::uintptr_t>(data);
    input_size += block.size;
  }
  reduce_whole_if_small();
}

// Small arrays of one dtype are packed into one. All parts run as a single call.
void CollectiveRequest::prepare_many() {
  const std::vector<Array>&ins = call.ins, &outs = call.outs;
  require(ins.size() == outs.size(), "all_reduce_many needs an out for each array");
  outcome_ = Outcome::kMany;
  summary.number = ins.size();
  if (!ins.empty()) summary.set_array(ins[0].dtype, ins[0].shape);

  struct Group {
    const DType* dtype;
    std::size_t size;
    int alone;  // the index of its only array, if that is large
    std::byte *memory, *next;
  };
  SmallVector<Group, 4> groups;
  const auto pack_of = [&](const DType& dtype) -> Group& {
    for (Group& group : groups) {
      if (group.dtype == &dtype && group.alone < 0) return group;
    }
    return groups.push_back({&dtype, 0, -1}), groups[groups.size() - 1];
  };
  // A scalar has a place among both the ints and the floats, since ranks may differ in that.
  const bool mixes = !is_bitwise(call.op) && call.op != ReduceOp::kAverage;
  const auto is_number = [&](const Array& in) {
    return mixes && !in.ndim() && carries_numbers(*in.dtype);
  };
  const DType &ints = DType::of(Type::kInt64), &floats = DType::of(Type::kFloat64);

  Hash agreed, known;
  agreed.add(std::uint64_t(call.kind) | std::uint64_t(call.op) << 8).add(ins.size());
  Regions large;
  for (std::size_t i = 0; i < ins.size(); ++i) {
    const Array& in = ins[i];
    check_op(call.op, *in.dtype);
    check_out(outs[i], *in.dtype, in.shape, i);
    add_shape(agreed, in);
    (is_number(in) ? known : agreed).add(in.dtype->hash);
    input_size += in.size;
    if (in.size > kLargestFused) {
      groups.push_back({in.dtype, in.size, int(i)});
      for (const Array* each : {&in, &outs[i]}) {
        if (each->is_dense()) large.push_back(region_of(*each, i));
      }
    } else if (is_number(in)) {
      pack_of(ints).size += in.size, pack_of(floats).size += in.size;
    } else {
      pack_of(*in.dtype).size += in.size;
    }
  }
  if (groups.empty()) pack_of(DType::of(is_bitwise(call.op) ? Type::kInt32 : Type::kFloat32));
  signature = agreed.value();
  flags |= agreed_flags::of_hash(known.value());

  // If large arrays share memory, one part would read another's result.
  const bool copies = are_tangled(large);
  rest.reserve(groups.size() - call.exact.empty());
  for (Group& group : groups) {
    Part& part = &group == groups.begin() ? first : rest.emplace_back();
    set_kernel(part, call.op, *group.dtype, planner_->size);
    plan_all_reduce(part, group.size);
    if (group.alone < 0) {
      part.in = part.out = group.next = group.memory = staging_.scratch(group.size);
    } else {
      const Array& in = ins[group.alone];
      part.in = copies ? staging_.copy_of(in) : staging_.input(in);
      part.out = staging_.output(outs[group.alone]);
    }
  }
  packed_.resize(ins.size());
  for (std::size_t i = 0; i < ins.size(); ++i) {
    const Array& in = ins[i];
    packed_[i] = nullptr;
    if (in.size > kLargestFused) continue;
    std::byte*& next = pack_of(*in.dtype).next;
    in.is_dense() ? copy_bytes(next, in.data, in.size) : in.pack(next);
    packed_[i] = std::exchange(next, next + in.size);
    if (!is_number(in)) continue;
    std::byte*& other = pack_of(in.dtype == &ints ? floats : ints).next;
    other = std::fill_n(other, in.size, std::byte{0});
  }
}

void CollectiveRequest::complete_many() {
  staging_.finish();
  for (std::size_t i = 0; i < packed_.size(); ++i) {
    const Array& out = call.outs[i];
    if (!packed_[i]) continue;
    out.is_dense() ? copy_bytes(out.data, packed_[i], out.size) : out.unpack(packed_[i]);
  }
}

}  // namespace coterie
