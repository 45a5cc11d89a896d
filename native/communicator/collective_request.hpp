// A collective from its arguments to its result. A blocking one lies on its caller's stack.
#pragma once

#include "communicator/call.hpp"
#include "communicator/planner.hpp"
#include "communicator/staging.hpp"
#include "os/hash.hpp"

namespace coterie {

// Fills in even counts if there are none, as np.array_split cuts. Throws BadArgument.
void cut_rows(SmallVector<std::int64_t, 4>& counts, int ranks, std::int64_t length);
// Throws BadArgument for an op that has no meaning for a dtype.
void check_op(ReduceOp op, const DType& dtype);

class CollectiveRequest final : public Collective {
 public:
  // One of the blocks that a call has received.
  struct Arrival {
    std::string_view descriptor;  // if blocks are described
    std::byte* data;
    std::size_t size;
  };

  CollectiveRequest() {}
  COTERIE_HOT ~CollectiveRequest() override {}

  // Checks `call`, and works out its parts. It sends nothing, and throws BadArgument.
  void prepare(const Planner& planner);
  const Planner& planner() const { return *planner_; }
  std::string text() const override;

  // The rest is for when it has succeeded.

  // Whether this rank has a result.
  bool receives() const { return receives_; }
  // Throws BadArgument if what arrived doesn't suit `out`. The group is none the worse for that.
  void check_fit() const {
    if (misfit_) [[unlikely]]
      complain_of_misfit();
  }
  // Whether the result is in blocks of memory that the call has found for it.
  bool has_arrivals() const {
    return data_part().own && !call.out && call.outs.empty() && call.concat_axis == 0;
  }
  std::size_t arrival_count() const { return data_part().out_blocks.size(); }
  Arrival arrival(std::size_t i) const;
  // Of joined rows: how many came from each rank, and the result's shape.
  std::span<const std::int64_t> row_counts() const { return row_counts_; }
  Dims joined_shape() const;
  // The memory of a result that the call was given none for. Joined rows begin at its start.
  os::Memory take_memory() { return std::move(part(data_part_).own); }
  // After `ran_exact_part`, what a rank gave as `exact`.
  std::span<const std::byte> exact_from(int member) const {
    const Extent block = rest.back().out_blocks[member];
    return {rest.back().own.get() + block.offset, block.size};
  }

  CollectiveCall call;

 private:
  // What becomes of the data part's output.
  enum class Outcome : std::uint8_t { kKnown, kOwnBlock, kMany, kRows, kDescribed, kBytes };

  // collective_request.cpp
  const Part& data_part() const { return data_part_ ? rest[data_part_ - 1] : first; }
  void set_input(Part& part, const Array& array);
  void add_scattered(Part& part, const Array& array);
  void expect_blocks(Part& part, std::size_t count, Outcome outcome);
  void add_exact_part();
  std::byte* place(Part& part) override;
  std::byte* place_in_own(Part& part, std::size_t spacing);
  // `inputs` have the owner 0.
  std::byte* place_in_outs(Part& part, Regions& inputs);
  void complete() override;
  void complete_outs();
  [[noreturn]] void complain_of_misfit() const;

  // reductions.cpp
  void prepare_reduction();
  void prepare_listed_reduction();
  void reduce_whole_if_small();
  void prepare_many();
  void plan_all_reduce(Part& part, std::size_t size);
  void complete_many();

  // gathers.cpp
  void prepare_rows();
  void prepare_transposing();
  void check_joined_out() const;
  void check_listed_outs();
  std::int64_t expected_rows(int rank) const;
  // The first whose rows are not as many as its out, or `out_counts`, is for; or -1.
  int unexpected_rank() const;
  std::byte* place_rows(Part& part);
  void complete_rows();

  // transfers.cpp
  void prepare_broadcast();
  void prepare_scatter();
  void prepare_listed_scatter();
  void prepare_shift();
  void prepare_list();
  void prepare_exchange();
  void prepare_bytes();
  void describe(const Array& array);
  void agree_on_root();
  void expect_described(Part& part, std::size_t count);
  std::span<const Array> outs() const;
  std::byte* place_described(Part& part);

  const Planner* planner_;
  std::shared_ptr<const Plan> exchange_plan_;
  Staging staging_;
  Outcome outcome_ = Outcome::kKnown;
  std::uint8_t data_part_ = 0;
  bool receives_ = true, misfit_ = false;
  std::byte* placed_ = nullptr;  // the base of the blocks that arrived
  std::size_t row_size_;
  Dims row_counts_;
  std::uint64_t checksum_;
  SmallVector<const std::byte*, 1> packed_;  // where each result is that must be copied, or null
};

// Throws BadArgument unless `out` has the dtype and shape of a result.
void check_out(const Array& out, const DType& dtype, const Dims& shape, int index = -1);

}  // namespace coterie
