// torch's calls that only move data, as steps.
#include <numeric>

#include "torch/backend.hpp"

namespace coterie::backend {
namespace {

using c10d::OpType;

// Has the step put the ranks' inputs, which are all of one length, end to end in `output`.
void join_in(Call& call, Step& step, const at::Tensor& output) {
  const std::int64_t ranks = call.group.size, each = step.in.numel();
  TORCH_CHECK_VALUE(output.numel() == ranks * each, "the output has ", output.numel(),
                    " elements, but ", ranks, " ranks with an input of ", each, " need ",
                    ranks * each);
  step.out = call.output(output);
  step.out_counts.assign(ranks, each);
}

void add_all_gather(Call& call, const at::Tensor& output, const at::Tensor& input) {
  Step& step = call.add("all_gather");
  step.in = call.input(input);
  join_in(call, step, output);
}

void receive_each(Call& call, Step& step, const Tensors& outputs) {
  require_one_each(call, outputs.size(), "outputs");
  for (const at::Tensor& output : outputs) step.outs.push_back(call.received(output));
}

// The elements in each rank's block, given the rows in it, or else cut evenly.
Backend::Counts elements_of(const at::Tensor& tensor, Backend::Counts rows, int ranks,
                            const char* what) {
  TORCH_CHECK_VALUE(tensor.dim() > 0, "all_to_all_single cuts dimension 0, and the ", what,
                    " has none");
  const std::int64_t height = tensor.size(0);
  if (rows.empty()) {
    TORCH_CHECK_VALUE(height % ranks == 0, ranks, " ranks can't share the ", what, "'s ", height,
                      " rows evenly");
    rows.assign(ranks, height / ranks);
  }
  const auto fits = [&](std::int64_t count) { return 0 <= count && count <= height; };
  TORCH_CHECK_VALUE(std::ssize(rows) == ranks && std::ranges::all_of(rows, fits) &&
                        std::reduce(rows.begin(), rows.end()) == height,
                    what, "_split_sizes must have an entry for each of the ", ranks,
                    " ranks, and add up to ", height, ", but it is ", c10::IntArrayRef(rows));
  for (std::int64_t& count : rows) count *= height ? tensor.numel() / height : 0;
  return rows;
}

void add_receive(Call& call, const Tensors& tensors, int source, int tag) {
  Step& step = call.add("recv", source);
  step.out = call.received(only(tensors)), step.tag = tag;
}

}  // namespace

Backend::Handle Backend::barrier(const c10d::BarrierOptions& options) {
  return collective({"coterie:barrier", OpType::BARRIER}, options,
                    [](Call& call) { call.add("barrier"); });
}

// Any barrier names the ranks that didn't come.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool) {
  barrier(options)->wait();
}

Backend::Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return collective({"coterie:broadcast", OpType::BROADCAST, tensors}, options, [&](Call& call) {
    Step& step = call.add("broadcast", options.rootRank);
    const bool is_root = options.rootRank == rank_;
    step.in = step.out = is_root ? call.sent(only(tensors)) : call.received(only(tensors));
    call.results = tensors;
  });
}

Backend::Handle Backend::allgather(Lists& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  return collective({"coterie:all_gather", OpType::ALLGATHER, inputs}, options, [&](Call& call) {
    Step& step = call.add("all_gather");
    step.in = call.sent(only(inputs));
    receive_each(call, step, only(outputs));
  });
}

Backend::Handle Backend::allgather_coalesced(Lists& by_rank, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) {
  const Label label{"coterie:all_gather", OpType::ALLGATHER_COALESCED, inputs};
  return collective(label, options, [&](Call& call) {
    require_one_each(call, by_rank.size(), "lists of outputs");
    for (const at::Tensor& input : inputs) call.add("all_gather").in = call.input(input);
    for (const Tensors& outputs : by_rank) {
      require_pairs(outputs, inputs);
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        call.steps[i].outs.push_back(call.output(outputs[i]));
      }
    }
  });
}

Backend::Handle Backend::COTERIE_ALL_GATHER_SINGLE(at::Tensor& output, at::Tensor& input,
                                                   const c10d::AllgatherOptions& options) {
  return collective({"coterie:all_gather", OpType::_ALLGATHER_BASE, input}, options,
                    [&](Call& call) { add_all_gather(call, output, input); });
}

Backend::Handle Backend::COTERIE_ALL_GATHER_SINGLES(Tensors& outputs, Tensors& inputs,
                                                    const c10d::AllgatherOptions& options) {
  return collective({"coterie:all_gather", OpType::COALESCED, inputs}, options, [&](Call& call) {
    require_pairs(outputs, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) add_all_gather(call, outputs[i], inputs[i]);
  });
}

Backend::Handle Backend::gather(Lists& outputs, Tensors& inputs,
                                const c10d::GatherOptions& options) {
  return collective({"coterie:gather", OpType::GATHER, inputs}, options, [&](Call& call) {
    Step& step = call.add("gather", options.rootRank);
    step.in = call.sent(only(inputs));
    if (options.rootRank == rank_) receive_each(call, step, only(outputs));
  });
}

Backend::Handle Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::GatherOptions& options) {
  return collective({"coterie:gather", OpType::GATHER, input}, options, [&](Call& call) {
    Step& step = call.add("gather", options.rootRank);
    step.in = call.input(input);
    if (options.rootRank == rank_) join_in(call, step, output);
  });
}

Backend::Handle Backend::scatter(Tensors& outputs, Lists& inputs,
                                 const c10d::ScatterOptions& options) {
  const Label label{"coterie:scatter", OpType::SCATTER,
                    inputs.empty() ? at::TensorList() : inputs[0]};
  return collective(label, options, [&](Call& call) {
    Step& step = call.add("scatter", options.rootRank);
    step.out = call.received(only(outputs));
    if (options.rootRank != rank_) return;
    require_one_each(call, only(inputs).size(), "inputs");
    for (const at::Tensor& input : inputs[0]) step.ins.push_back(call.sent(input));
  });
}

Backend::Handle Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                  const c10d::AllToAllOptions& options) {
  return collective({"coterie:all_to_all", OpType::ALLTOALL, inputs}, options, [&](Call& call) {
    require_one_each(call, inputs.size(), "inputs");
    require_one_each(call, outputs.size(), "outputs");
    Step& step = call.add("all_to_all");
    for (const at::Tensor& input : inputs) step.ins.push_back(call.input(input));
    for (const at::Tensor& output : outputs) step.outs.push_back(call.output(output));
  });
}

Backend::Handle Backend::COTERIE_ALL_TO_ALL_SINGLE(at::Tensor& output, at::Tensor& input,
                                                   Counts& output_rows, Counts& input_rows,
                                                   const c10d::AllToAllOptions& options) {
  return collective({"coterie:all_to_all", OpType::ALLTOALL_BASE, input}, options, [&](Call& call) {
    Step& step = call.add("all_to_all");
    step.in = call.input(input), step.out = call.output(output);
    step.counts = elements_of(input, input_rows, size_, "input");
    step.out_counts = elements_of(output, output_rows, size_, "output");
  });
}

Backend::Handle Backend::send(Tensors& tensors, int destination, int tag) {
  return message({"coterie:send", OpType::SEND, tensors}, [&](Call& call) {
    TORCH_CHECK_VALUE(0 <= destination && destination < size_, "there is no rank ", destination);
    Step& step = call.add("send", destination);
    step.in = call.sent(only(tensors)), step.tag = tag;
    call.results = tensors;
  });
}

Backend::Handle Backend::recv(Tensors& tensors, int source, int tag) {
  return message({"coterie:recv", OpType::RECV, tensors}, [&](Call& call) {
    TORCH_CHECK_VALUE(0 <= source && source < size_, "there is no rank ", source);
    add_receive(call, tensors, source, tag);
  });
}

Backend::Handle Backend::recvAnysource(Tensors& tensors, int tag) {
  return message({"coterie:recvAnySource", OpType::RECVANYSOURCE, tensors},
                 [&](Call& call) { add_receive(call, tensors, -1, tag); });
}

}  // namespace coterie::backend
