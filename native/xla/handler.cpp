#include "xla/handler.hpp"

#include <xla/ffi/api/ffi.h>

#include <array>
#include <cstring>

#include "xla/groups.hpp"

namespace coterie::jax {
namespace {

namespace ffi = ::xla::ffi;

// The attribute `numbers`, as coterie/jax/_primitive.py writes it. After these come the counts and
// the out_counts that the call has, one for each rank.
enum Number {
  kGroup,
  kPeer,
  kTag,
  kBy,
  kAxis,
  kConcatAxis,
  kExclusive,
  kPeriodic,
  kIsDerivative,
  kGetsZeros,
  kHasCounts,
  kHasOutCounts,
  kNumbers,
};

// By XLA_FFI_DataType. coterie/jax refuses the others.
const auto& dtypes() {
  static const auto all = [] {
    using enum ffi::DataType;
    constexpr std::pair<ffi::DataType, const char*> kNames[] = {
        {PRED, "bool"},          {S8, "int8"},
        {S16, "int16"},          {S32, "int32"},
        {S64, "int64"},          {U8, "uint8"},
        {U16, "uint16"},         {U32, "uint32"},
        {U64, "uint64"},         {F16, "float16"},
        {BF16, "bfloat16"},      {F32, "float32"},
        {F64, "float64"},        {C64, "complex64"},
        {C128, "complex128"},    {F8E4M3FN, "float8_e4m3fn"},
        {F8E5M2, "float8_e5m2"},
    };
    std::array<const coterie_dtype*, 256> found{};
    for (const auto& [type, name] : kNames) {
      found[static_cast<int>(type)] = core->dtype_named(name, ffi::ByteWidth(type));
    }
    return found;
  }();
  return all;
}

coterie_array array_of(const ffi::AnyBuffer& buffer) {
  const ffi::AnyBuffer::Dimensions shape = buffer.dimensions();
  return {buffer.untyped_data(), dtypes()[static_cast<int>(buffer.element_type())],
          int(shape.size()), shape.begin(), nullptr};
}

ffi::Error run(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view kind,
               std::string_view op, ffi::Span<const std::int64_t> numbers, double timeout) {
  const std::shared_ptr<const Group> group = Group::find(numbers[kGroup]);
  if (!group) return ffi::Error::Internal("ClosedError: the group of this function is gone");
  coterie_call call{};
  call.kind = core->kind_named(std::string(kind).c_str());
  call.op = core->op_named(std::string(op).c_str());
  call.peer = numbers[kPeer], call.tag = numbers[kTag], call.by = numbers[kBy];
  call.axis = numbers[kAxis], call.concat_axis = numbers[kConcatAxis];
  call.exclusive = numbers[kExclusive], call.periodic = numbers[kPeriodic];
  call.timeout = timeout;
  // JAX takes no derivative on a rank that sees no need, and its next call must not stand in.
  if (numbers[kIsDerivative]) call.remark = ", for a derivative";
  const std::int64_t* counts = numbers.begin() + kNumbers;
  if (numbers[kHasCounts])
    call.counts = std::exchange(counts, counts + core->size(group->communicator));
  if (numbers[kHasOutCounts]) call.out_counts = counts;

  const auto operand = [&](std::size_t i) { return *operands.get<ffi::AnyBuffer>(i); };
  const auto result = [&](std::size_t i) { return **results.get<ffi::AnyBuffer>(i); };
  std::vector<coterie_array> ins, outs;
  if (operands.size() > 2) {
    for (std::size_t i = 1; i < operands.size(); ++i) {
      ins.push_back(array_of(operand(i))), outs.push_back(array_of(result(i)));
    }
    call.ins = ins.data(), call.outs = outs.data(), call.in_count = call.out_count = ins.size();
  } else {
    if (operands.size() > 1) call.in = array_of(operand(1));
    if (results.size() > 1 && !numbers[kGetsZeros]) call.out = array_of(result(1));
  }
  if (std::string failure = group->run(call); !failure.empty()) {
    return ffi::Error::Internal(std::move(failure));
  }
  if (numbers[kGetsZeros]) std::memset(result(1).untyped_data(), 0, result(1).size_bytes());
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  static const auto* const handler = ffi::Ffi::Bind()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attr<std::string_view>("kind")
                                         .Attr<std::string_view>("op")
                                         .Attr<ffi::Span<const std::int64_t>>("numbers")
                                         .Attr<double>("timeout")
                                         .To(run)
                                         .release();
  return handler->Call(frame);
}

}  // namespace coterie::jax
