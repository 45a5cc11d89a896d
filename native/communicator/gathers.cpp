// all_gather, gather and all_to_all of one array: blocks of rows, joined in rank order.
//
// Blocks travel with the axis that joins them in front. Their lengths show in their first chunks,
// so no round is spent on counts. Rows of no bytes can't be counted so, and their number travels
// instead of them.
#include "communicator/collective_request.hpp"
#include "engine/agreed_flags.hpp"

namespace coterie {
namespace {

// Those that NumPy gives Python's numbers. Ranks that all pass such numbers may differ in it.
bool holds_numbers(const DType& dtype) {
  using enum Type;
  return dtype.is(kBool) || dtype.is(kInt64) || dtype.is(kUInt64) || dtype.is(kFloat64) ||
         dtype.is(kComplex128);
}

}  // namespace

void CollectiveRequest::prepare_rows() {
  const Planner& planner = *planner_;
  Array& in = call.in;
  require(in.dtype, "this call needs an array");
  const bool cuts = call.kind == Kind::kAllToAll;
  require(!cuts || in.ndim() > 0, "all_to_all cuts an axis, and a scalar has none");
  if (in.ndim() == 0) in = in.axis_first(0), summary.set_array(in.dtype, in.shape);
  if (!cuts) call.concat_axis = call.axis;
  const int axis = call.axis, joined = call.concat_axis;
  require(std::min(axis, joined) >= 0 && std::max(axis, joined) < in.ndim(),
          "there is no such axis");
  summary.axis = axis, summary.concat_axis = joined;
  if (cuts) cut_rows(call.counts, planner.size, in.shape[axis]);

  Hash agreed;
  agreed.add(std::uint64_t(call.kind) | axis << 8 | joined << 16 | std::uint64_t(call.peer) << 32);
  for (int i = 0; i < in.ndim(); ++i) agreed.add(i == joined ? -1 : in.shape[i]);
  holds_numbers(*in.dtype) ? void(flags |= agreed_flags::of_hash(in.dtype->hash))
                           : void(agreed.add(in.dtype->hash));
  // All ranks must cut one axis alike for the blocks to join along another.
  for (int i = 0; axis != joined && i < planner.size; ++i) agreed.add(call.counts[i]);
  signature = agreed.value();
  if (call.out) check_joined_out();
  if (!call.outs.empty()) check_listed_outs();

  Part& part = first;
  part.plan = cuts                         ? planner.plan(Algorithm::kAllToAll, false)
              : call.kind == Kind::kGather ? planner.plan(Algorithm::kGather, call.peer)
                                           : planner.plan(Algorithm::kAllGather);
  const bool gathers_here = call.kind != Kind::kGather || call.peer == planner.rank;
  expect_blocks(part, gathers_here ? planner.size : 0, Outcome::kRows);
  // The executor takes care of any overlap with the input.
  if (gathers_here && call.out.is_dense() && joined == 0) {
    part.out = call.out.data, part.out_size = call.out.size;
  }
  if (axis != joined) return prepare_transposing();

  const std::span<const std::int64_t> rows =
      cuts ? std::span(call.counts) : std::span(&in.shape[axis], 1);
  row_size_ = in.row_size(axis);
  if (row_size_ == 0) {
    part.in = reinterpret_cast<const std::byte*>(rows.data()), part.in_size = rows.size_bytes();
  } else if (axis == 0) {
    set_input(part, in);
  } else {
    set_input(part, in.axis_first(axis));
  }
  std::size_t offset = 0;
  for (const std::int64_t count : rows) {
    const std::size_t size = row_size_ ? count * row_size_ : sizeof count;
    part.in_blocks.push_back({std::exchange(offset, offset + size), size});
  }
}

void CollectiveRequest::prepare_transposing() {
  const Array& in = call.in;
  const std::int64_t& length = in.shape[call.concat_axis];
  std::byte* const packed = staging_.scratch(in.size + planner_->size * sizeof length);
  std::size_t offset = 0;
  for (std::int64_t start = 0, member = 0; member < planner_->size;
       start += call.counts[member++]) {
    const Array block = in.part(call.axis, start, call.counts[member]).axis_first(call.concat_axis);
    const std::size_t row = block.row_size(), size = row ? block.size : sizeof length;
    row ? block.pack(packed + offset) : void(std::memcpy(packed + offset, &length, size));
    first.in_blocks.push_back({std::exchange(offset, offset + size), size});
    if (member == planner_->rank) row_size_ = row;
  }
  first.in = packed, first.in_size = offset;
  input_size = in.size;
}

// All but its length along the axis must be right.
void CollectiveRequest::check_joined_out() const {
  const Array &in = call.in, &out = call.out;
  const int joined = call.concat_axis;
  bool fits = out.dtype == in.dtype && out.ndim() == in.ndim();
  for (int i = 0; fits && i < in.ndim(); ++i) {
    fits =
        i == joined || out.shape[i] == (i == call.axis ? call.counts[planner_->rank] : in.shape[i]);
  }
  if (fits) return;
  const Dims shape = joined_shape();
  const std::string wanted = ", but the result is " + in_words(in.dtype->name, shape, joined);
  if (out.dtype != in.dtype) {
    throw BadArgument(BadArgument::kType, "out has dtype " + out.dtype->name + wanted);
  }
  const bool is_stack =
      call.kind != Kind::kAllToAll && out.ndim() == in.ndim() + 1 && out.shape[0] == planner_->size;
  const char* const advice =
      is_stack ? ". Inputs are joined along an axis that they have: to stack them, pass x[None]"
               : "";
  throw BadArgument(BadArgument::kValue, "out is " + out.in_words() + wanted + advice);
}

void CollectiveRequest::check_listed_outs() {
  require(!call.out && call.in.ndim() == 1 && std::ssize(call.outs) == planner_->size,
          "a list of outputs needs a vector for each rank");
  for (std::size_t i = 0; i < call.outs.size(); ++i) {
    const Array& out = call.outs[i];
    require(out.ndim() == 1, "a list of outputs needs a vector for each rank");
    check_out(out, *call.in.dtype, out.shape, i);
    is_large |= out.size >= kLargeCall;
  }
}

std::int64_t CollectiveRequest::expected_rows(int rank) const {
  return call.outs.empty() ? call.out_counts[rank] : call.outs[rank].shape[0];
}

int CollectiveRequest::unexpected_rank() const {
  if (call.outs.empty() && call.out_counts.empty()) return -1;
  for (int rank = 0; rank < planner_->size; ++rank) {
    if (row_counts_[rank] != expected_rows(rank)) return rank;
  }
  return -1;
}

Dims CollectiveRequest::joined_shape() const {
  Dims shape = call.in.shape;
  if (call.axis != call.concat_axis) shape[call.axis] = call.counts[planner_->rank];
  std::int64_t& length = shape[call.concat_axis] = 0;
  for (const std::int64_t count : row_counts_) length += count;
  return shape;
}

std::byte* CollectiveRequest::place_rows(Part& part) {
  if (!call.outs.empty()) {
    for (std::size_t i = 0; i < call.outs.size(); ++i) {
      misfit_ |= part.out_blocks[i].size != call.outs[i].size;
    }
    const Array& own = call.outs[planner_->rank];
    Regions inputs;
    if (call.kind == Kind::kAllToAll || own.data != part.in) {  // else it lies in its place
      inputs.push_back({reinterpret_cast<std::uintptr_t>(part.in), part.in_size, 0});
    }
    return place_in_outs(part, inputs);
  }
  std::size_t size = 0;
  for (Extent& block : part.out_blocks) block.offset = std::exchange(size, size + block.size);
  const bool fits = call.loose ? size <= part.out_size : size == part.out_size;
  return part.out && fits && row_size_ ? part.out : place_in_own(part, 1);
}

void CollectiveRequest::complete_rows() {
  Part& part = first;
  for (const Extent& block : part.out_blocks) {
    std::int64_t count = row_size_ ? block.size / row_size_ : 0;
    if (!row_size_ && block.size == sizeof count)
      std::memcpy(&count, placed_ + block.offset, block.size);
    row_counts_.push_back(count);
  }
  if ((misfit_ = unexpected_rank() >= 0)) return;
  if (!call.outs.empty()) return complete_outs();
  const int joined = call.concat_axis;
  if (!part.own || (!call.out && joined == 0)) return;

  Array result = call.out;
  if (!result) result.dtype = call.in.dtype, result.shape = joined_shape();
  const std::int64_t length = joined_shape()[joined], room = result.shape[joined];
  if ((misfit_ = call.loose ? length > room : length != room)) return;
  os::Memory memory;
  if (!call.out) result.settle(), result.data = (memory = os::allocate(result.size)).get();
  result.part(joined, 0, length).axis_first(joined).unpack(part.own.get());
  part.own = std::move(memory);
}

}  // namespace coterie
