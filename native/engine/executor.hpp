// Runs a collective's plan, as far as it can go without waiting.
#pragma once

#include "engine/channel.hpp"
#include "engine/held_blocks.hpp"

namespace coterie {

// Lending saves a copy, and costs a wait for the readers to be done.
constexpr std::size_t kLeastLent = 4096;

class Executor {
 public:
  enum class State { kStalled, kMoved, kFinished };

  // What it can tell of a call that is stalled.
  struct Symptoms {
    int awaited;
    bool confused;            // for good, because a message belongs to another call than this one
    bool is_cut;              // the awaited member's stream has ended
    Nanos quiet_after;        // see Channel
    std::vector<bool> heard;  // by member: whether it has sent anything in this call
  };

  virtual ~Executor() = default;

  // `flags` are those that the engine adds to the call's own. See Channel::be_eager for the last.
  virtual void start(Collective& task, std::uint32_t flags, bool eager) = 0;
  virtual State advance() = 0;
  // Makes sure that no peer's late read counts, and that no late write lands.
  virtual void abandon() = 0;
  virtual void arm() = 0;
  virtual Symptoms symptoms() const = 0;

  int awaited() const { return awaited_; }
  // Once it has finished, those of all ranks.
  std::uint32_t flags() const { return header_.flags; }

 protected:
  Header header_{};
  int awaited_ = 0;
};

// `Link` is a Channel or a MultiplexedChannel.
template <class Link>
class ExecutorOn final : public Executor {
 public:
  template <class... Arguments>
  ExecutorOn(int member, int size, Chunking chunking, Arguments&&... arguments)
      : channel_(std::forward<Arguments>(arguments)...),
        member_(member),
        size_(size),
        chunking_(chunking) {
    operands_.resize(size), outputs_.resize(size + 1);
  }

  Link& channel() { return channel_; }

  void start(Collective& task, std::uint32_t flags, bool eager) override;
  State advance() override;
  void abandon() override;
  void arm() override { channel_.arm(); }
  Symptoms symptoms() const override;

 private:
  void start_part();
  [[gnu::noinline]] void look_for_shared_arrays(const std::byte* in);
  void start_plan(const Plan& plan);
  [[gnu::noinline]] void start_bundling();
  [[gnu::noinline]] bool start_next_phase();
  bool finish_part();
  [[gnu::noinline]] void check_shared() const;

  // Each returns false to stall, and must then be safe to repeat.
  [[gnu::noinline]] bool run_steps(bool& moved);
  bool run(const Step& step, std::size_t chunk, bool& last);
  bool copy(const Step& step, Extent chunk, std::size_t total);
  [[gnu::noinline]] bool reduce(const Step& step, Extent chunk, std::size_t total);
  [[gnu::noinline]] bool meet(const Step& step, Extent chunk, bool last);
  bool send_whole(const Step& step);
  bool reduce_whole(const Step& step);
  bool signal(const Step& step);
  bool wait(const Step& step);
  bool learn(const Step& step);
  void place(Block block);
  [[gnu::noinline]] void pack(const Step& step);
  bool have_come(const Step& step);

  const Header* next_header(int member, bool take_offer = false);
  bool agrees(const Header& header);
  bool confuse() { return confused_ = true, false; }
  Header header_for(std::size_t size, std::size_t total) const;
  std::byte* address(Block block, std::size_t offset) const {
    // Scattered blocks have a null base, to which only zero may be added as a pointer.
    const auto base = reinterpret_cast<std::uintptr_t>(bases_[block.buffer]);
    return reinterpret_cast<std::byte*>(base + tables_[block.buffer][block.index].offset + offset);
  }

  Link channel_;
  const int member_, size_;
  const Chunking chunking_;

  Collective* task_ = nullptr;
  std::size_t part_number_ = 0;
  Part* part_ = nullptr;
  std::byte* bases_[kBuffers] = {};
  const Extent* tables_[kBuffers] = {};
  os::Memory input_copy_;
  std::optional<std::uint64_t> lendable_;  // the input's place in the arena
  std::optional<Offer> offer_;
  Extents shared_slices_;
  HeldBlocks held_;
  shm::Stores result_stores_;

  // In round r, a step works on its chunk r - lag. The steps before `first_` have finished.
  const Plan* plan_ = nullptr;
  std::size_t phases_begun_ = 0;  // of its later ones
  std::span<const Step> steps_;
  std::size_t round_ = 0, first_ = 0, next_ = 0;
  std::size_t come_ = 0;    // how many of the next step's sources are known to be there
  std::size_t worked_ = 0;  // bytes, in this `advance`
  bool confused_ = false;
  bool brief_ = false;     // the plan is a swap, of one chunk that no rank lends
  bool declined_ = false;  // some member's arrays are not shared

  SmallVector<Operand, 4> operands_;
  SmallVector<std::byte*, 5> outputs_;
};

}  // namespace coterie
