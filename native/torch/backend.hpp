// The c10d::Backend "coterie". Its methods' names are torch's.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torch/work.hpp"

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
#define COTERIE_SINCE_2_14(name, before) before
#else
#define COTERIE_SINCE_2_14(name, before) name
#endif
#define COTERIE_ALL_GATHER_SINGLE COTERIE_SINCE_2_14(all_gather_single, _allgather_base)
#define COTERIE_ALL_GATHER_SINGLES \
  COTERIE_SINCE_2_14(all_gather_single_coalesced, allgather_into_tensor_coalesced)
#define COTERIE_REDUCE_SCATTER_SINGLE \
  COTERIE_SINCE_2_14(reduce_scatter_single, _reduce_scatter_base)
#define COTERIE_REDUCE_SCATTER_SINGLES \
  COTERIE_SINCE_2_14(reduce_scatter_single_coalesced, reduce_scatter_tensor_coalesced)
#define COTERIE_ALL_TO_ALL_SINGLE COTERIE_SINCE_2_14(all_to_all_single, alltoall_base)

namespace coterie::backend {

class Backend final : public c10d::Backend {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;
  using Counts = std::vector<std::int64_t>;

  // If it `shares`, its ranks are on one host, and gain from tensors in shared memory.
  Backend(std::shared_ptr<Shared> shared, bool shares);
  ~Backend() override;

  // backend.cpp
  const std::string getBackendName() const override { return "coterie"; }
  c10::intrusive_ptr<Options> getBackendOptions();     // torch 2.9 on
  void setTimeout(std::chrono::milliseconds timeout);  // torch 2.9 on
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return shared_->collectives_made; }
  bool supportsTensorAlloc(c10::DeviceIndex gpu) override { return shares_ && gpu < 0; }
  at::Tensor allocateTensor(long length, at::TensorOptions options) override;
  void shutdown() override;
  void abort() override;
  // For the interpreter's exit, once the groups are closed.
  static void finish_all();

  // reductions.cpp
  Handle allreduce(Tensors&, const c10d::AllreduceOptions&) override;
  Handle allreduce_sparse(Tensors&, const c10d::AllreduceOptions&) override;
  Handle allreduce_coalesced(Tensors&, const c10d::AllreduceCoalescedOptions&) override;
  Handle reduce(Tensors&, const c10d::ReduceOptions&) override;
  Handle reduce_scatter(Tensors&, Lists&, const c10d::ReduceScatterOptions&) override;
  Handle COTERIE_REDUCE_SCATTER_SINGLE(at::Tensor&, at::Tensor&,
                                       const c10d::ReduceScatterOptions&) override;
  Handle COTERIE_REDUCE_SCATTER_SINGLES(Tensors&, Tensors&,
                                        const c10d::ReduceScatterOptions&) override;

  // moves.cpp
  Handle barrier(const c10d::BarrierOptions&) override;
  void monitoredBarrier(const c10d::BarrierOptions&, bool) override;
  Handle broadcast(Tensors&, const c10d::BroadcastOptions&) override;
  Handle allgather(Lists&, Tensors&, const c10d::AllgatherOptions&) override;
  Handle allgather_coalesced(Lists&, Tensors&, const c10d::AllgatherOptions&) override;
  Handle COTERIE_ALL_GATHER_SINGLE(at::Tensor&, at::Tensor&,
                                   const c10d::AllgatherOptions&) override;
  Handle COTERIE_ALL_GATHER_SINGLES(Tensors&, Tensors&, const c10d::AllgatherOptions&) override;
  Handle gather(Lists&, Tensors&, const c10d::GatherOptions&) override;
  Handle gather_single(at::Tensor&, at::Tensor&,
                       const c10d::GatherOptions&);  // torch 2.14 on
  Handle scatter(Tensors&, Lists&, const c10d::ScatterOptions&) override;
  Handle alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  Handle COTERIE_ALL_TO_ALL_SINGLE(at::Tensor&, at::Tensor&, Counts&, Counts&,
                                   const c10d::AllToAllOptions&) override;
  Handle send(Tensors&, int destination, int tag) override;
  Handle recv(Tensors&, int source, int tag) override;
  Handle recvAnysource(Tensors&, int tag) override;

 private:
  // Adds a call's steps, or throws for arguments that won't do.
  using Describe = c10::function_ref<void(Call&)>;

  Handle collective(const Label& label, const auto& options, Describe describe) {
    return collective(label, options.timeout, !options.asyncOp, describe);
  }
  Handle collective(const Label& label, std::chrono::milliseconds timeout, bool blocks,
                    Describe describe);
  Handle message(const Label& label, Describe describe);
  c10::intrusive_ptr<Work> prepare(const Label& label, double timeout, Describe describe);
  void refuse(const Label& label, const std::exception& error);

  const std::shared_ptr<Shared> shared_;
  const bool shares_;
};

// torch passes a list of one wherever a rank could once have had several GPUs.
template <class Item>
const Item& only(const std::vector<Item>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "this call takes one tensor or list from each rank, not ",
                    items.size());
  return items[0];
}

inline void require_one_each(const Call& call, std::size_t count, const char* what) {
  TORCH_CHECK_VALUE(count == std::size_t(call.group.size), "the list of ", what, " has ", count,
                    " tensors, but the group has ", call.group.size, " ranks");
}

inline void require_pairs(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "this call has ", inputs.size(),
                    " inputs, but ", outputs.size(), " outputs");
}

}  // namespace coterie::backend
