// torch's reductions, as steps.
#include "torch/backend.hpp"

namespace coterie::backend {
namespace {

using c10d::OpType;

void add_reduce_scatter(Call& call, const at::Tensor& output, const at::Tensor& input,
                        const c10d::ReduceOp& op) {
  const std::int64_t ranks = call.group.size;
  TORCH_CHECK_VALUE(input.numel() == ranks * output.numel(), "the input has ", input.numel(),
                    " elements, but ", ranks, " ranks with an output of ", output.numel(), " need ",
                    ranks * output.numel());
  Step& step = call.add("reduce_scatter");
  step.in = call.input(input), step.out = call.output(output);
  step.op = call.reduction(op, step.in, step.out);
}

}  // namespace

Backend::Handle Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const bool is_sparse = !tensors.empty() && tensors[0].is_sparse();
  const char* const title = is_sparse ? "coterie:sparse_all_reduce" : "coterie:all_reduce";
  return collective({title, OpType::ALLREDUCE, tensors}, options, [&](Call& call) {
    Step& step = call.add("all_reduce");
    step.in = step.out = is_sparse ? call.sparse(only(tensors)) : call.output(only(tensors), true);
    step.op = call.reduction(options.reduceOp, step.in, step.out);
  });
}

Backend::Handle Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

// Tensors need a step for each op, as that may depend on their dtype.
Backend::Handle Backend::allreduce_coalesced(Tensors& tensors,
                                             const c10d::AllreduceCoalescedOptions& options) {
  const Label label{"coterie:all_reduce_coalesced", OpType::ALLREDUCE_COALESCED, tensors};
  return collective(label, options, [&](Call& call) {
    for (const at::Tensor& tensor : tensors) {
      at::Tensor out = call.output(tensor, true), in = out;
      const std::string_view op = call.reduction(options.reduceOp, in, out);
      const auto found = std::ranges::find(call.steps, op, &Step::op);
      Step& step = found == call.steps.end() ? call.add("all_reduce_many") : *found;
      step.op = op.data();
      step.ins.push_back(std::move(in)), step.outs.push_back(std::move(out));
    }
  });
}

Backend::Handle Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return collective({"coterie:reduce", OpType::REDUCE, tensors}, options, [&](Call& call) {
    Step& step = call.add("reduce", options.rootRank);
    if (options.rootRank == rank_) {
      step.in = step.out = call.output(only(tensors), true);
    } else {
      step.in = call.input(only(tensors)), call.results = tensors;
    }
    step.op = call.reduction(options.reduceOp, step.in, step.out);
  });
}

Backend::Handle Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  const Label label{"coterie:reduce_scatter", OpType::REDUCE_SCATTER,
                    inputs.empty() ? at::TensorList() : inputs[0]};
  return collective(label, options, [&](Call& call) {
    require_one_each(call, only(inputs).size(), "inputs");
    Step& step = call.add("reduce_scatter");
    step.out = call.output(only(outputs));
    for (const at::Tensor& block : inputs[0]) {
      const bool is_first = step.ins.empty();
      at::Tensor& in = step.ins.emplace_back(call.input(block));
      step.op = call.reduction(options.reduceOp, in, is_first ? step.out : at::Tensor());
    }
  });
}

Backend::Handle Backend::COTERIE_REDUCE_SCATTER_SINGLE(at::Tensor& output, at::Tensor& input,
                                                       const c10d::ReduceScatterOptions& options) {
  return collective({"coterie:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, input}, options,
                    [&](Call& call) { add_reduce_scatter(call, output, input, options.reduceOp); });
}

Backend::Handle Backend::COTERIE_REDUCE_SCATTER_SINGLES(Tensors& outputs, Tensors& inputs,
                                                        const c10d::ReduceScatterOptions& options) {
  return collective({"coterie:reduce_scatter", OpType::COALESCED, inputs}, options,
                    [&](Call& call) {
                      require_pairs(outputs, inputs);
                      for (std::size_t i = 0; i < inputs.size(); ++i) {
                        add_reduce_scatter(call, outputs[i], inputs[i], options.reduceOp);
                      }
                    });
}

}  // namespace coterie::backend
