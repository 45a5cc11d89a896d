#include "engine/executor.hpp"

#include <algorithm>
#include <bit>

#include "engine/agreed_flags.hpp"
#include "engine/multiplexed_channel.hpp"

namespace coterie {
namespace {

// After this many bytes `advance` returns, so that deadlines and signals get their turn.
constexpr std::size_t kSlice = 1 << 20;

// A block this long would only push itself out of the cache, so it is written past it.
constexpr std::size_t kLargerThanCache = 8 << 20;

// With more sources than this, a step that stalls remembers how far it has come.
constexpr std::size_t kMostRescanned = 4;

// Each lap of the ring costs a look at every reader's receipt.
constexpr std::size_t kLeastLap = 32 << 10;

constexpr std::size_t kLargestSum = std::size_t{1} << 62;

bool overlap(const std::byte* a, std::size_t a_size, const std::byte* b, std::size_t b_size) {
  return a && b && a < b + b_size && b < a + a_size;
}

}  // namespace

template <class Link>
void ExecutorOn<Link>::start(Collective& task, std::uint32_t flags, bool eager) {
  if constexpr (Link::kLends) channel_.be_eager(eager);
  task_ = &task;
  part_ = &task.first, part_number_ = 0;
  header_ = {.call = static_cast<std::uint32_t>(task.number + kFirstCount),
             .flags = task.flags | flags,
             .signature = task.signature};
  bases_[kDescriptorsIn] = reinterpret_cast<std::byte*>(task.sent.data());
  tables_[kDescriptorsIn] = task.sent_blocks.data();
  tables_[kDescriptorsOut] = task.arrived_blocks.data();
  start_part();
}

template <class Link>
void ExecutorOn<Link>::start_part() {
  Part& part = *part_;
  const std::byte* in = part.in;
  const bool in_place = in == part.out && part.in_size == part.out_size;
  if (overlap(in, part.in_size, part.out, part.out_size) &&
      (!in_place || part.aliasing == Aliasing::kCopyFirst)) [[unlikely]] {
    input_copy_ = os::allocate(part.in_size);
    copy_bytes(input_copy_.get(), in, part.in_size);
    in = input_copy_.get();
  }
  // Plans write only to kOut and kDescriptorsOut.
  bases_[kIn] = const_cast<std::byte*>(in);
  bases_[kOut] = part.out;
  tables_[kIn] = part.in_blocks.data();
  tables_[kOut] = part.out_blocks.data();

  lendable_ = std::nullopt;
  offer_ = std::nullopt;
  if constexpr (Link::kLends) {
    if (in && part.in_size >= kLeastLent) look_for_shared_arrays(in);
    // Two ranks have their pair buffers for that.
    if (size_ > 2) channel_.expect_to_send(2 * part.in_size + kLeastLap, part.plan->lap);
  }
  start_plan(offer_ ? *part.shared_plan : *part.plan);
}

template <class Link>
void ExecutorOn<Link>::look_for_shared_arrays(const std::byte* in) {
  const Part& part = *part_;
  if (!(lendable_ = Arena::get().locate(in, part.in_size))) return;
  if (part.shared_plan) {
    const auto out = in == part.out ? lendable_ : Arena::get().locate(part.out, part.out_size);
    if (out) offer_ = Offer{*lendable_, *out};
  }
  if (in == part.out && part.aliasing == Aliasing::kOverwrites) lendable_ = std::nullopt;
  if (!offer_) return;
  shared_slices_.clear();
  slice_evenly(part.in_size, size_, shared_slices_);
  tables_[kOut] = shared_slices_.data();
}

template <class Link>
void ExecutorOn<Link>::start_plan(const Plan& plan) {
  plan_ = &plan, steps_ = plan.steps;
  phases_begun_ = round_ = first_ = next_ = come_ = 0;
  if (plan.held) start_bundling();
  declined_ = false;
  brief_ = plan.is_swap && part_->in_size < std::min(kLeastLent, chunking_.least / 2);
}

// The flag is set before the first message, since a rank may never hear from this one again.
template <class Link>
void ExecutorOn<Link>::start_bundling() {
  tables_[kHeld] = held_.begin(plan_->held);
  for (const Extent& block : part_->in_blocks) {
    if (block.size > plan_->most_bundled) header_.flags |= agreed_flags::kLarge;
  }
}

// Returns false if none is left.
template <class Link>
bool ExecutorOn<Link>::start_next_phase() {
  using enum Phase::When;
  const Phase::When skipped = header_.flags & agreed_flags::kLarge ? kSmall : kLarge;
  while (phases_begun_ < plan_->later_phases.size()) {
    const Phase& phase = plan_->later_phases[phases_begun_++];
    if (phase.when == skipped) continue;
    steps_ = phase.steps;
    round_ = first_ = next_ = 0;
    return true;
  }
  held_.clear();
  return false;
}

template <class Link>
Executor::State ExecutorOn<Link>::advance() {
  const std::uint64_t activity = channel_.activity();
  bool moved = false;
  const auto stall = [&] {
    awaited_ = channel_.awaited();
    return moved || channel_.activity() != activity ? State::kMoved : State::kStalled;
  };
  if (channel_.has_backlog()) channel_.flush();
  if (confused_) return stall();
  for (worked_ = 0;;) {
    if (brief_) {
      if (first_ == 0 && send_whole(steps_[0])) ++first_, moved = true;
      if (first_ == 1 && reduce_whole(steps_[1])) ++first_, moved = true;
      if (first_ < 2) return stall();
    }
    if (first_ < steps_.size() && !run_steps(moved))
      return worked_ >= kSlice ? State::kMoved : stall();
    if (!plan_->later_phases.empty() && start_next_phase()) continue;
    if (!finish_part()) return stall();
    if (++part_number_ == task_->part_count()) return State::kFinished;
    part_ = &task_->part(part_number_);
    if (part_->role == Part::Role::kExact &&
        !(task_->ran_exact_part = agreed_flags::needs_exact_part(header_.flags))) {
      return State::kFinished;
    }
    start_part();
  }
}

// Returns whether the plan has ended.
template <class Link>
bool ExecutorOn<Link>::run_steps(bool& moved) {
  while (first_ < steps_.size()) {
    if (next_ == steps_.size() || steps_[next_].lag > round_) {
      round_ = std::max(round_ + 1, steps_[first_].lag);
      next_ = first_;
    }
    if (worked_ >= kSlice) return false;
    const Step& step = steps_[next_];
    bool last = true;
    if (!run(step, round_ - step.lag, last)) {
      if (!declined_) return false;
      tables_[kOut] = part_->out_blocks.data();
      start_plan(*part_->plan);
      continue;
    }
    moved = true;
    if (last && next_ == first_) ++first_;
    ++next_;
  }
  return true;
}

template <class Link>
bool ExecutorOn<Link>::finish_part() {
  if (!channel_.settled()) return false;
  if (offer_) check_shared();
  if (part_->role == Part::Role::kChecksum &&
      std::any_of(part_->out, part_->out + part_->out_size,
                  [](std::byte each) { return each != std::byte{0}; })) {
    return confuse();
  }
  input_copy_.reset();
  offer_ = std::nullopt;
  return true;
}

// Another group's failure may have moved pages at the edge of this call's memory.
template <class Link>
void ExecutorOn<Link>::check_shared() const {
  if (!Arena::get().locate(part_->out, 0) || !Arena::get().locate(bases_[kIn], 0)) {
    throw std::runtime_error("a shared array was cut off by the failure of another call");
  }
}

template <class Link>
void ExecutorOn<Link>::abandon() {
  channel_.revoke();
  if (offer_) Arena::get().retire(part_->out, part_->out_size);
  offer_ = std::nullopt;
  input_copy_.reset();
  held_.clear();
}

template <class Link>
Executor::Symptoms ExecutorOn<Link>::symptoms() const {
  const int awaited = channel_.awaited();
  Symptoms symptoms{awaited, confused_, channel_.is_cut(awaited), channel_.quiet_after(awaited)};
  for (int member = 0; member < size_; ++member) {
    symptoms.heard.push_back(channel_.has_heard(member, task_->number));
  }
  return symptoms;
}

template <class Link>
COTERIE_HOT bool ExecutorOn<Link>::run(const Step& step, std::size_t index, bool& last) {
  using Verb = Step::Verb;
  if (step.verb == Verb::kCopy || step.verb == Verb::kReduce || step.verb == Verb::kMeet) {
    const std::size_t total = tables_[step.block.buffer][step.block.index].size;
    Extent chunk{0, total};
    // Partial results of the 16-bit floats are twice as wide.
    const int shift = part_->reduction.widens();
    // Meeting has no pipeline to fill.
    const std::size_t least = step.verb == Verb::kMeet ? kSlice : chunking_.least >> shift;
    if (total > least && step.block.buffer <= kHeld) {  // descriptors are never cut
      const std::size_t even = std::bit_ceil(total) >> std::countr_zero(chunking_.pieces);
      const std::size_t each = std::max(least, std::min(even, chunking_.most >> shift));
      if (index * each >= total) return true;
      chunk = {index * each, std::min(each, total - index * each)};
      last = chunk.offset + chunk.size == total;
    } else if (index > 0) {
      return true;
    }
    const bool ran = step.verb == Verb::kCopy     ? copy(step, chunk, total)
                     : step.verb == Verb::kReduce ? reduce(step, chunk, total)
                                                  : meet(step, chunk, last);
    if (ran) worked_ += chunk.size;
    return ran;
  }
  if (index > 0) return true;
  switch (step.verb) {
    case Verb::kWait:
      return wait(step);
    case Verb::kLearn:
      return learn(step);
    case Verb::kPlace:
      return place(step.block), true;
    case Verb::kPack:
      return pack(step), true;
    case Verb::kUnpack:
      return held_.unpack(step.block.index, step.sources) || confuse();
    default:
      return signal(step);
  }
}

template <class Link>
Header ExecutorOn<Link>::header_for(std::size_t size, std::size_t total) const {
  Header header = header_;
  header.size = size;
  header.total = total;
  return header;
}

template <class Link>
bool ExecutorOn<Link>::agrees(const Header& header) {
  if (header.call != header_.call || header.signature != header_.signature) return confuse();
  return header.flags == header_.flags || agreed_flags::merge(header_.flags, header.flags) ||
         confuse();
}

template <class Link>
COTERIE_HOT const Header* ExecutorOn<Link>::next_header(int member, bool take_offer) {
  for (;;) {
    const Header* header = channel_.header(member);
    if (!header || !agrees(*header)) return nullptr;
    channel_.note_heard(member, task_->number);
    if (header->location != Location::kOffer || take_offer) return header;
    channel_.release(
        member);  // that member will find that not all arrays are shared, and start over
  }
}

// A step that waits for many ranks polls only the first that it lacks.
template <class Link>
bool ExecutorOn<Link>::have_come(const Step& step) {
  for (; come_ < step.sources.size(); ++come_) {
    const int member = step.sources[come_].member;
    if (member >= 0 && !next_header(member)) return false;
  }
  return come_ = 0, true;
}

template <class Link>
[[gnu::flatten]] bool ExecutorOn<Link>::copy(const Step& step, Extent chunk, std::size_t total) {
  const Source& source = step.sources[0];
  std::byte* const into = step.writes ? address(step.block, chunk.offset) : nullptr;
  const std::byte* data = nullptr;
  bool borrowed = false;
  if (source.member >= 0) {
    const Header* header = next_header(source.member);
    if (!header) return false;
    if (header->size != chunk.size || header->total != total) return confuse();
    borrowed = header->location == Location::kLent;
  } else {
    if (source.block.buffer == kHeld && !held_[source.block.index].offset) return confuse();
    data = address(source.block, chunk.offset);
    if (lendable_ && source.block.buffer == kIn && !into && chunk.size >= kLeastLent &&
        std::ranges::all_of(step.to,
                            [&](int to) { return to != member_ && channel_.is_local(to); })) {
      if (!channel_.reserve(step.to, 0).data) return false;
      Header header = header_for(chunk.size, total);
      header.location = Location::kLent;
      channel_.lend(step.to, header, {*lendable_ + (data - bases_[kIn])});
      return true;
    }
  }
  Channel::Room room;
  if (!step.to.empty() && !(room = channel_.reserve(step.to, chunk.size)).data) return false;
  if (source.member >= 0 && !(data = channel_.payload(source.member, into))) return false;

  // Borrowed bytes are passed on only from a copy, made before asking whether they still count.
  const bool staged = room.needed || (room.data && borrowed);
  if (chunk.size) {
    if (staged) channel_.fill(room, data, chunk.size);
    // A reduction in place has just read these lines, so they are in the cache anyway.
    const bool just_read = bases_[kIn] == bases_[kOut] && part_->aliasing == Aliasing::kOverwrites;
    const bool past_cache = total >= kLargerThanCache && !just_read;
    if (into && into != data) {
      // A rank with no input has nothing to keep in the cache, so the quicker way will do.
      past_cache && !bases_[kIn] ? result_stores_.copy(into, data, chunk.size)
                                 : copy_bytes(into, data, chunk.size, past_cache);
    }
  }
  if (borrowed && !channel_.still_lent(source.member)) return false;
  if (room.data) channel_.post(step.to, header_for(chunk.size, total), staged ? room.data : data);
  if (source.member >= 0 && !source.keep) channel_.release(source.member);
  return true;
}

template <class Link>
bool ExecutorOn<Link>::reduce(const Step& step, Extent chunk, std::size_t total) {
  const Reduction& reduction = part_->reduction;
  const auto size_as = [&](bool partial) {
    return partial ? reduction.partial_size(chunk.size) : chunk.size;
  };
  const std::size_t count = step.sources.size();
  if (count > kMostRescanned && !have_come(step)) return false;
  bool borrowed = false;
  int answered = -1;  // a member whose pair buffer goes back with the result in it
  for (std::size_t i = 0; i < count; ++i) {
    const Source& source = step.sources[i];
    operands_[i].partial = source.partial;
    if (source.member < 0) {
      operands_[i].data = address(source.block, chunk.offset);
      continue;
    }
    const Header* header = next_header(source.member);
    if (!header) return false;
    if (header->size != size_as(source.partial) || header->total != total) return confuse();
    if (!(operands_[i].data = channel_.payload(source.member))) return false;
    borrowed |= header->location == Location::kLent;
    if (header->location == Location::kPairBuffer && step.to.size() == 1 &&
        step.to[0] == source.member && !source.keep && header->size == size_as(step.partial)) {
      answered = source.member;
    }
  }
  // Once that pair buffer is released, nothing may stall. It is room enough, but there must be a
  // slot.
  if (answered >= 0 && (borrowed || !channel_.reserve(step.to, 0).data)) answered = -1;
  if (answered >= 0) channel_.release(answered);
  Channel::Room room;
  if (!step.to.empty() && !(room = channel_.reserve(step.to, size_as(step.partial))).data) {
    return false;
  }
  std::size_t outputs = 0;
  if (step.writes) outputs_[outputs++] = address(step.block, chunk.offset);
  const bool fills = room.needed && step.writes && channel_.prefers_fill(chunk.size);
  if ((room.needed && !fills) || !step.writes) outputs_[outputs++] = room.data;
  reduction.reduce({operands_.data(), count}, {outputs_.data(), outputs}, chunk.size, step.partial);
  if (fills) channel_.fill(room, outputs_[0], chunk.size), outputs_[outputs++] = room.data;

  for (std::size_t i = 0; borrowed && i < count; ++i) {
    const int member = step.sources[i].member;
    if (member >= 0 && channel_.is_local(member) && !channel_.still_lent(member)) return false;
  }
  if (room.data) {
    channel_.post(step.to, header_for(size_as(step.partial), total), outputs_[outputs - 1]);
  }
  for (const Source& source : step.sources) {
    if (source.member >= 0 && source.member != answered && !source.keep) {
      channel_.release(source.member);
    }
  }
  return true;
}

// These two are `copy` and `reduce` less all that can't happen in a brief call. That is the small
// all_reduce, of whose time they save up to a tenth.
template <class Link>
[[gnu::flatten]] bool ExecutorOn<Link>::send_whole(const Step& step) {
  const std::size_t size = tables_[kIn][0].size;
  const Channel::Room room = channel_.reserve(step.to, size);
  if (!room.data) return false;
  if (room.needed) channel_.fill(room, bases_[kIn], size);
  channel_.post(step.to, header_for(size, size), bases_[kIn]);
  return true;
}

template <class Link>
[[gnu::flatten]] bool ExecutorOn<Link>::reduce_whole(const Step& step) {
  const std::size_t size = tables_[kIn][0].size;
  Operand* operand = operands_.data();
  for (const Source& source : step.sources) {
    *operand = {bases_[kIn], false};
    if (source.member >= 0) {
      const Header* header = next_header(source.member);
      if (!header) return false;
      if (header->size != size || header->total != size) return confuse();
      if (!(operand->data = channel_.payload(source.member))) return false;
    }
    ++operand;
  }
  part_->reduction.reduce({operands_.data(), operand}, {&bases_[kOut], 1}, size, false);
  for (const Source& source : step.sources) {
    if (source.member >= 0) channel_.release(source.member);
  }
  return true;
}

// Letting go of an offer tells its owner that this rank's block of its output is written.
template <class Link>
bool ExecutorOn<Link>::meet(const Step& step, Extent chunk, bool last) {
  const std::size_t count = step.sources.size();
  const std::size_t offset = address(step.block, chunk.offset) - bases_[kOut];
  for (std::size_t& i = come_; i < count; ++i) {
    const int member = step.sources[i].member;
    if (member < 0) {
      operands_[i] = {bases_[kIn] + offset, false};
      outputs_[i] = bases_[kOut] + offset;
      continue;
    }
    const Header* header = next_header(member, true);
    if (!header) return false;
    if (header->location != Location::kOffer) return declined_ = true, false;
    const Offer offer = channel_.offer(member);
    operands_[i] = {channel_.reach(member, offer.in + offset, chunk.size), false};
    outputs_[i] = channel_.reach(member, offer.out + offset, chunk.size);
  }
  come_ = 0;
  for (const Source& source : step.sources) {
    if (source.member >= 0 && !channel_.still_lent(source.member)) return false;
  }
  part_->reduction.reduce({operands_.data(), count}, {outputs_.data(), count}, chunk.size, false);
  for (const Source& source : step.sources) {
    if (source.member >= 0 && !channel_.still_lent(source.member)) return false;
  }
  for (const Source& source : step.sources) {
    if (source.member < 0) continue;
    channel_.count_in_place(source.member, chunk.size);
    if (last) channel_.release(source.member);
  }
  return true;
}

template <class Link>
[[gnu::flatten]] bool ExecutorOn<Link>::signal(const Step& step) {
  const Channel::Room room = channel_.reserve(step.to, 0);
  if (!room.data) return false;
  Header header = header_for(0, 0);
  if (step.verb == Step::Verb::kOffer) {
    header.location = Location::kOffer;
    channel_.lend(step.to, header, *offer_);
  } else {
    if (step.block.index >= 0) header.total = tables_[step.block.buffer][step.block.index].size;
    channel_.post(step.to, header, room.data);
  }
  return true;
}

template <class Link>
[[gnu::flatten]] bool ExecutorOn<Link>::wait(const Step& step) {
  for (; come_ < step.sources.size(); ++come_) {
    const Header* header = next_header(step.sources[come_].member);
    if (!header) return false;
    if (header->size != 0) return confuse();
  }
  come_ = 0;
  for (const Source& source : step.sources) channel_.release(source.member);
  return true;
}

template <class Link>
[[gnu::flatten]] bool ExecutorOn<Link>::learn(const Step& step) {
  const Source& source = step.sources[0];
  const Buffer buffer = step.block.buffer;
  std::size_t length;
  if (source.member < 0) {
    length = tables_[source.block.buffer][source.block.index].size;
  } else {
    const Header* header = next_header(source.member);
    if (!header) return false;
    length = header->total;
    if constexpr (Link::kLends) {
      if (buffer == kDescriptorsOut) channel_.expect_another(source.member);  // the data
    }
  }
  // No rank sends more, and so the sum of all blocks can't overflow.
  const std::size_t most = buffer == kDescriptorsOut
                               ? Messages::kLongestDescriptor
                               : kLargestSum >> std::bit_width(unsigned(size_));
  if (length > most) return confuse();
  const int index = step.block.index;
  (buffer == kOut    ? part_->out_blocks[index]
   : buffer == kHeld ? held_[index]
                     : task_->arrived_blocks[index])
      .size = length;
  return true;
}

template <class Link>
void ExecutorOn<Link>::place(Block first) {
  if (first.buffer == kOut) return void(bases_[kOut] = task_->place(*part_));
  if (first.buffer == kHeld) return void(held_.place(first.index));
  std::size_t size = 0;
  for (Extent& block : task_->arrived_blocks) block.offset = std::exchange(size, size + block.size);
  task_->arrived.resize(size);
  bases_[first.buffer] = reinterpret_cast<std::byte*>(task_->arrived.data());
}

template <class Link>
void ExecutorOn<Link>::pack(const Step& step) {
  std::vector<Extent> blocks;
  blocks.reserve(step.sources.size());
  for (const Source& source : step.sources) {
    const std::size_t size = tables_[source.block.buffer][source.block.index].size;
    const bool is_large = source.block.buffer == kIn && size > plan_->most_bundled;
    // An empty input may have no address, which would mean that it is left out.
    const void* const data = size ? address(source.block, 0) : static_cast<const void*>(this);
    blocks.push_back({is_large ? 0 : reinterpret_cast<std::uintptr_t>(data), size});
  }
  held_.pack(step.block.index, blocks);
}

template class ExecutorOn<Channel>;
template class ExecutorOn<MultiplexedChannel>;

}  // namespace coterie
