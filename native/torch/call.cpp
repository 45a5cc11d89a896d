#include "torch/call.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

namespace coterie::backend {
namespace {

// torch sends objects as bytes, after an int64 for the length of each.
constexpr std::int64_t kMostObjects = 1 << 16;

// torch itself doesn't check that a storage is still long enough for its tensor.
bool has_room(const at::Tensor& tensor) {
  const std::size_t reach =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  return tensor.numel() == 0 || reach <= tensor.storage().nbytes();
}

at::Tensor with_room_for_signature(const at::Tensor& tensor) {
  return at::empty(tensor.numel() + COTERIE_SIGNATURE_SIZE / tensor.itemsize(), tensor.dtype());
}

}  // namespace

Step& Call::add(const char* kind, int peer) {
  Step& step = steps.emplace_back();
  step.kind = kind, step.peer = peer;
  return step;
}

void Call::check(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.is_cpu() || tensor.is_cuda(),
                   "the backend \"coterie\" takes CPU tensors and CUDA ones, and this one is on ",
                   tensor.device(), ". Move it with .cpu()");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
                   "this call takes dense tensors; all_reduce takes sparse COO ones too");
  TORCH_CHECK_TYPE(tensor.has_storage() && !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
                       !tensor._is_zerotensor(),
                   "this tensor has no memory of its own; pass a plain one, such as a DTensor's "
                   ".to_local()");
  TORCH_CHECK_VALUE(!tensor.is_conj() && !tensor.is_neg(),
                    "this tensor is a conjugated or negated view; resolve that first");
  TORCH_CHECK_VALUE(has_room(tensor),
                    "this tensor reaches beyond its storage, which has been freed or made shorter");
  if (tensor.is_cuda()) gpu = tensor.device();
}

at::Tensor Call::input(const at::Tensor& tensor) {
  check(tensor);
  return tensor.contiguous();
}

at::Tensor Call::output(const at::Tensor& tensor, bool is_read_too) {
  check(tensor);
  results.push_back(tensor);
  if (tensor.is_contiguous()) return tensor;
  at::Tensor stand_in =
      is_read_too ? tensor.contiguous() : at::empty_like(tensor, at::MemoryFormat::Contiguous);
  // An alias keeps this storage if the program gives the tensor another.
  endings_.push_back([target = tensor.alias(), stand_in] {
    if (has_room(target)) target.copy_(stand_in);
  });
  return stand_in;
}

// Nothing but its dtype tells a pickle from other data.
bool Call::is_signed(const at::Tensor& tensor) const {
  const at::ScalarType type = tensor.scalar_type();
  return group.needs_signatures &&
         (type == at::kByte || (type == at::kLong && tensor.numel() <= kMostObjects));
}

at::Tensor Call::sent(const at::Tensor& tensor) {
  at::Tensor data = input(tensor);
  if (!is_signed(data)) return data;
  at::Tensor whole = with_room_for_signature(data);
  whole.narrow(0, 0, data.numel()).copy_(data.view(-1));
  TORCH_CHECK(core->sign(group.communicator, whole.data_ptr(), data.nbytes()), "signing failed");
  return whole;
}

at::Tensor Call::received(const at::Tensor& tensor) {
  at::Tensor data = output(tensor);
  if (!is_signed(data)) return data;
  at::Tensor whole = with_room_for_signature(data);
  endings_.push_back([&group = group, target = data.view(-1), whole] {
    if (!core->verify(group.communicator, whole.data_ptr(), target.nbytes())) {
      group.throw_from("altered");
    }
    if (has_room(target)) target.copy_(whole.narrow(0, 0, target.numel()));
  });
  return whole;
}

at::Tensor Call::sparse(const at::Tensor& tensor) {
  check(tensor._values());
  results.push_back(tensor);
  return tensor;
}

const char* Call::reduction(const c10d::ReduceOp& op, at::Tensor& in, const at::Tensor& out) {
  using Op = c10d::ReduceOp;
  const bool is_bool = in.scalar_type() == at::kBool;
  const bool has_fractions = in.is_floating_point() || in.is_complex();
  TORCH_CHECK_VALUE(!in.is_sparse() || op.op_ == Op::PREMUL_SUM ||
                        (op.op_ == Op::SUM && !is_bool) || (op.op_ == Op::AVG && has_fractions),
                    "a sparse tensor of ", in.scalar_type(), " can't be reduced with this op");
  switch (op.op_) {
    case Op::SUM:
      return is_bool ? "any" : "sum";
    case Op::AVG:
      if (has_fractions || is_bool) return "avg";
      if (!out.defined()) return "sum";
      endings_.push_back([total = out.alias(), ranks = group.size] {
        if (has_room(total)) total.div_(ranks, "trunc");
      });
      return "sum";
    case Op::PREMUL_SUM: {
      TORCH_CHECK_TYPE(has_fractions, "PREMUL_SUM takes floating-point tensors, not ",
                       in.scalar_type());
      const auto* given = dynamic_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
      TORCH_CHECK_VALUE(given, "PREMUL_SUM needs a factor");
      in = given->tensor_factor.defined() ? in.mul(given->tensor_factor.reshape({}))
                                          : in.mul(given->double_factor);
      return "sum";
    }
    case Op::PRODUCT:
      return "prod";
    case Op::MIN:
      return "min";
    case Op::MAX:
      return "max";
    case Op::BAND:
      return "band";
    case Op::BOR:
      return "bor";
    case Op::BXOR:
      return "bxor";
    default:
      TORCH_CHECK_VALUE(false, "this ReduceOp is no reduction");
  }
}

void Call::end() {
  for (; !endings_.empty(); endings_.pop_back()) endings_.back()();
}

}  // namespace coterie::backend
