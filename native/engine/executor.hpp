// Runs a collective's plan, as far as it can go without waiting.
#pragma once

#include "engine/channel.hpp"
#include "engine/task.hpp"

namespace coterie {

class Executor {
 public:
  enum class State { kStalled, kMoved, kFinished };

  Executor(Channel& channel, int member, int size);

  void start(Task& task);
  State advance();
  // Makes sure that no peer's late read counts, and that no late write lands.
  void abandon();

  // Whether it is stalled for good, because a message belongs to another call than this one.
  bool is_confused() const { return confused_; }

 private:
  void start_part();
  void start_plan(const Plan& plan);
  bool finish_part();
  [[gnu::noinline]] void check_shared() const;

  // Each returns false to stall, and must then be safe to repeat.
  [[gnu::noinline]] bool run(const Step& step, std::size_t chunk, bool& last);
  bool copy(const Step& step, Extent chunk, std::size_t total);
  bool reduce(const Step& step, Extent chunk, std::size_t total);
  bool meet(const Step& step, Extent chunk, bool last);
  bool send_whole(const Step& step);
  bool reduce_whole(const Step& step);
  bool signal(const Step& step);
  bool wait(const Step& step);
  bool learn(const Step& step);
  void place(Buffer buffer);

  const Header* next_header(int member, bool take_offer = false);
  bool agrees(const Header& header);
  bool confuse() { return confused_ = true, false; }
  Header header_for(std::size_t size, std::size_t total) const;
  std::byte* address(Block block, std::size_t offset) const {
    // Scattered blocks have a null base, to which only zero may be added as a pointer.
    const auto base = reinterpret_cast<std::uintptr_t>(bases_[block.buffer]);
    return reinterpret_cast<std::byte*>(base + tables_[block.buffer][block.index].offset + offset);
  }

  Channel& channel_;
  const int member_;

  Task* task_ = nullptr;
  Part* part_ = nullptr;
  const Recipe* recipe_ = nullptr;
  Header header_{};
  std::byte* bases_[kBuffers] = {};
  const Extent* tables_[kBuffers] = {};
  os::Memory input_copy_;
  std::optional<std::uint64_t> lendable_;  // the input's place in the arena
  std::optional<Offer> offer_;

  // In round r, a step works on its chunk r - lag. The steps before `first_` have finished.
  std::span<const Step> steps_;
  std::size_t round_ = 0, first_ = 0, next_ = 0;
  std::size_t worked_ = 0;  // bytes, in this `advance`
  bool confused_ = false;
  bool brief_ = false;     // the plan is a swap, of one chunk that no rank lends
  bool declined_ = false;  // some member's arrays are not shared

  std::vector<Operand> operands_;
  std::vector<std::byte*> outputs_;
};

}  // namespace coterie
