// One call of torch.distributed, as calls of the core and what is left to do after them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "torch/group.hpp"

namespace coterie::backend {

using Tensors = std::vector<at::Tensor>;

// A call of the core, with the names of coterie_call. Its tensors are contiguous, and travel as
// vectors, since torch asks only that their numbers of elements agree.
struct Step {
  const char* kind;
  const char* op = "sum";
  int peer = 0, tag = 0;
  at::Tensor in, out;
  Tensors ins, outs;
  std::vector<std::int64_t> counts, out_counts;
};

// torch's operations within its scope know nothing of the caller's autograd, autocast, inference
// mode or tracing. Like Gloo, the backend writes to tensors behind autograd's back.
class Unobserved : c10::impl::ForceDispatchKeyGuard {
 public:
  Unobserved()
      : ForceDispatchKeyGuard(
            c10::default_included_set,
            c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

// Its methods are called within `Unobserved`, and throw for a tensor that won't do.
class Call {
 public:
  explicit Call(const Group& its_group) : group(its_group) {}

  Step& add(const char* kind, int peer = 0);
  // What a step is to use for a tensor that the call reads, or writes: that one, or a stand-in.
  at::Tensor input(const at::Tensor& tensor);
  at::Tensor output(const at::Tensor& tensor, bool is_read_too = false);
  // The same, in the calls that torch moves its pickles with. Where they must be, those are signed.
  at::Tensor sent(const at::Tensor& tensor);
  at::Tensor received(const at::Tensor& tensor);
  // For an all_reduce, the only call that takes one.
  at::Tensor sparse(const at::Tensor& tensor);
  // Gives the core's op that leaves `out` as torch's does, and may replace `in` to that end.
  const char* reduction(const c10d::ReduceOp& op, at::Tensor& in, const at::Tensor& out);

  // Once all steps have succeeded.
  void end();

  const Group& group;
  c10::SmallVector<Step, 1> steps;
  Tensors results;  // what its future gives
  std::optional<at::Device> gpu;

 private:
  void check(const at::Tensor& tensor);
  bool is_signed(const at::Tensor& tensor) const;

  std::vector<std::function<void()>> endings_;  // the last runs first
};

}  // namespace coterie::backend
