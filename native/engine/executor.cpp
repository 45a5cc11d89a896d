#include "engine/executor.hpp"

#include <algorithm>
#include <bit>

#include "engine/agreed_form.hpp"

namespace coterie {
namespace {

// Lending saves a copy, and costs a wait for the readers to be done.
constexpr std::size_t kLeastLent = 4096;
// After this many bytes `advance` returns, so that deadlines and signals get their turn.
constexpr std::size_t kSlice = 1 << 20;

// A block this long would only push itself out of the cache, so it is written past it.
constexpr std::size_t kLargerThanCache = 8 << 20;

constexpr std::size_t kLargestSum = std::size_t{1} << 62;

bool overlap(const std::byte* a, std::size_t a_size, const std::byte* b, std::size_t b_size) {
  return a && b && a < b + b_size && b < a + a_size;
}

}  // namespace

Executor::Executor(Channel& channel, int member, int size)
    : channel_(channel), member_(member), operands_(size), outputs_(size + 1) {}

void Executor::start(Task& task) {
  task_ = &task;
  part_ = task.parts.data();
  header_ = {.call = static_cast<std::uint32_t>(task.call + kFirstCount),
             .form = agreed_form::of(task),
             .signature = task.recipe().signature};
  start_part();
}

void Executor::start_part() {
  Part& part = *part_;
  const Recipe& recipe = *(recipe_ = part.recipe);
  const std::byte* in = part.in;
  const bool in_place = in == part.out && part.in_size == part.out_size;
  if (overlap(in, part.in_size, part.out, part.out_size) &&
      (!in_place || recipe.aliasing == Aliasing::kCopyFirst)) [[unlikely]] {
    input_copy_ = os::allocate(part.in_size);
    copy_bytes(input_copy_.get(), in, part.in_size);
    in = input_copy_.get();
  }
  // Plans write only to kOut and kFormOut.
  bases_[kIn] = const_cast<std::byte*>(in);
  bases_[kOut] = part.out;
  bases_[kFormIn] = reinterpret_cast<std::byte*>(const_cast<char*>(recipe.forms.data()));
  tables_[kIn] = part.scattered.empty() ? recipe.blocks[kIn].data() : part.scattered.data();
  tables_[kOut] = recipe.blocks[kOut].data();
  tables_[kFormIn] = recipe.blocks[kFormIn].data();
  if (recipe.learns) {
    tables_[kOut] = (part.blocks = recipe.blocks[kOut]).data();
    tables_[kFormOut] = (part.form_blocks = recipe.blocks[kFormOut]).data();
  }

  lendable_ = std::nullopt;
  offer_ = std::nullopt;
  if (part.in_size >= kLeastLent && (lendable_ = Arena::get().locate(in, part.in_size))) {
    if (recipe.shared_plan) {
      const auto out = in == part.out ? lendable_ : Arena::get().locate(part.out, part.out_size);
      if (out) offer_ = Offer{*lendable_, *out};
    }
    if (in == part.out && recipe.aliasing == Aliasing::kOverwrites) lendable_ = std::nullopt;
  }
  if (offer_) tables_[kOut] = recipe.shared_blocks.data();
  start_plan(offer_ ? *recipe.shared_plan : *recipe.plan);
}

void Executor::start_plan(const Plan& plan) {
  steps_ = plan.steps;
  round_ = first_ = next_ = 0;
  declined_ = false;
  brief_ = plan.is_swap && part_->in_size < std::min(kLeastLent, recipe_->least_chunk);
}

Executor::State Executor::advance() {
  const std::uint64_t activity = channel_.activity();
  bool moved = false;
  const auto stall = [&] {
    return moved || channel_.activity() != activity ? State::kMoved : State::kStalled;
  };
  if (channel_.has_backlog()) channel_.flush();
  if (confused_) return stall();
  if (brief_) {
    if (first_ == 0 && send_whole(steps_[0])) ++first_, moved = true;
    if (first_ == 1 && reduce_whole(steps_[1])) ++first_, moved = true;
    if (first_ < 2) return stall();
  }
  for (worked_ = 0;;) {
    while (first_ < steps_.size()) {
      if (next_ == steps_.size() || steps_[next_].lag > round_) {
        round_ = std::max(round_ + 1, steps_[first_].lag);
        next_ = first_;
      }
      if (worked_ >= kSlice) return State::kMoved;
      const Step& step = steps_[next_];
      bool last = true;
      if (!run(step, round_ - step.lag, last)) {
        if (!declined_) return stall();
        tables_[kOut] = recipe_->blocks[kOut].data();
        start_plan(*recipe_->plan);
        continue;
      }
      moved = true;
      if (last && next_ == first_) ++first_;
      ++next_;
    }
    if (!finish_part()) return stall();
    if (part_ == &task_->parts.back()) return State::kFinished;
    ++part_;
    if (part_->recipe->number_flags && !agreed_form::needs_exact_part(header_.form)) {
      return State::kFinished;
    }
    start_part();
  }
}

bool Executor::finish_part() {
  if (!channel_.settled()) return false;
  if (offer_) check_shared();
  if (recipe_->balanced && std::any_of(part_->out, part_->out + part_->out_size,
                                       [](std::byte each) { return each != std::byte{0}; })) {
    return confuse();
  }
  input_copy_.reset();
  offer_ = std::nullopt;
  return true;
}

// Another group's failure may have moved pages at the edge of this call's memory.
void Executor::check_shared() const {
  if (!Arena::get().locate(part_->out, 0) || !Arena::get().locate(bases_[kIn], 0)) {
    throw std::runtime_error("a shared array was cut off by the failure of another call");
  }
}

void Executor::abandon() {
  channel_.revoke();
  if (offer_) Arena::get().retire(part_->out, part_->out_size);
  offer_ = std::nullopt;
  input_copy_.reset();
}

bool Executor::run(const Step& step, std::size_t index, bool& last) {
  using Verb = Step::Verb;
  if (step.verb == Verb::kCopy || step.verb == Verb::kReduce || step.verb == Verb::kMeet) {
    const std::size_t total = tables_[step.block.buffer][step.block.index].size;
    Extent chunk{0, total};
    // Meeting has no pipeline to fill.
    const std::size_t least = step.verb == Verb::kMeet ? kSlice : recipe_->least_chunk;
    if (total > least && step.block.buffer <= kOut) {  // forms are never cut
      const std::size_t even = std::bit_ceil(total) >> std::countr_zero(recipe_->pieces);
      const std::size_t each = std::max(least, std::min(even, recipe_->most_chunk));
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
      return place(step.block.buffer), true;
    default:
      return signal(step);
  }
}

Header Executor::header_for(std::size_t size, std::size_t total) const {
  Header header = header_;
  header.size = size;
  header.total = total;
  return header;
}

bool Executor::agrees(const Header& header) {
  if (header.call != header_.call || header.signature != header_.signature) return confuse();
  return header.form == header_.form || agreed_form::merge(header_.form, header.form) || confuse();
}

const Header* Executor::next_header(int member, bool take_offer) {
  for (;;) {
    const Header* header = channel_.header(member);
    if (!header || !agrees(*header)) return nullptr;
    channel_.note_heard(member, task_->call);
    if (header->location != Location::kOffer || take_offer) return header;
    channel_.release(
        member);  // that member will find that not all arrays are shared, and start over
  }
}

bool Executor::copy(const Step& step, Extent chunk, std::size_t total) {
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
    const bool just_read =
        bases_[kIn] == bases_[kOut] && recipe_->aliasing == Aliasing::kOverwrites;
    const bool past_cache = total >= kLargerThanCache && !just_read;
    if (into && into != data) copy_bytes(into, data, chunk.size, past_cache);
  }
  if (borrowed && !channel_.still_lent(source.member)) return false;
  if (room.data) channel_.post(step.to, header_for(chunk.size, total), staged ? room.data : data);
  if (source.member >= 0 && !source.keep) channel_.release(source.member);
  return true;
}

bool Executor::reduce(const Step& step, Extent chunk, std::size_t total) {
  const Reduction& reduction = recipe_->reduction;
  const auto size_as = [&](bool partial) {
    return partial ? reduction.partial_size(chunk.size) : chunk.size;
  };
  const std::size_t count = step.sources.size();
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
[[gnu::flatten]] bool Executor::send_whole(const Step& step) {
  const std::size_t size = tables_[kIn][0].size;
  const Channel::Room room = channel_.reserve(step.to, size);
  if (!room.data) return false;
  if (room.needed) channel_.fill(room, bases_[kIn], size);
  channel_.post(step.to, header_for(size, size), bases_[kIn]);
  return true;
}

[[gnu::flatten]] bool Executor::reduce_whole(const Step& step) {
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
  recipe_->reduction.reduce({operands_.data(), operand}, {&bases_[kOut], 1}, size, false);
  for (const Source& source : step.sources) {
    if (source.member >= 0) channel_.release(source.member);
  }
  return true;
}

// Letting go of an offer tells its owner that this rank's block of its output is written.
bool Executor::meet(const Step& step, Extent chunk, bool last) {
  const std::size_t count = step.sources.size();
  const std::size_t offset = address(step.block, chunk.offset) - bases_[kOut];
  for (std::size_t i = 0; i < count; ++i) {
    const int member = step.sources[i].member;
    if (member < 0) {
      operands_[i] = {bases_[kIn] + offset, false};
      outputs_[i] = bases_[kOut] + offset;
      continue;
    }
    const Header* header = next_header(member, true);
    if (!header) return false;
    if (header->location != Location::kOffer) return declined_ = true, false;
    if (!channel_.still_lent(member)) return false;
    const Offer offer = channel_.offer(member);
    operands_[i] = {channel_.reach(member, offer.in + offset, chunk.size), false};
    outputs_[i] = channel_.reach(member, offer.out + offset, chunk.size);
  }
  recipe_->reduction.reduce({operands_.data(), count}, {outputs_.data(), count}, chunk.size, false);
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

bool Executor::signal(const Step& step) {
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

bool Executor::wait(const Step& step) {
  for (const Source& source : step.sources) {
    const Header* header = next_header(source.member);
    if (!header) return false;
    if (header->size != 0) return confuse();
  }
  for (const Source& source : step.sources) channel_.release(source.member);
  return true;
}

bool Executor::learn(const Step& step) {
  const Source& source = step.sources[0];
  auto& table = step.block.buffer == kOut ? part_->blocks : part_->form_blocks;
  if (source.member < 0) {
    table[step.block.index].size = tables_[source.block.buffer][source.block.index].size;
    return true;
  }
  const Header* header = next_header(source.member);
  if (!header) return false;
  // No rank sends more, and so the sum of all blocks can't overflow.
  const std::size_t most = step.block.buffer == kOut ? kLargestSum / table.size() : kLargestPayload;
  if (header->total > most) return confuse();
  table[step.block.index].size = header->total;
  return true;
}

void Executor::place(Buffer buffer) {
  Part& part = *part_;
  const std::size_t spacing = buffer == kOut ? recipe_->spacing : 1;
  std::size_t size = 0;
  for (Extent& block : buffer == kOut ? part.blocks : part.form_blocks) {
    block.offset = (size + spacing - 1) & -spacing;
    size = block.offset + block.size;
  }
  if (buffer == kFormOut) {
    part.forms.resize(size);
    bases_[buffer] = reinterpret_cast<std::byte*>(part.forms.data());
    return;
  }
  part.size = size;
  const bool fits = recipe_->loose ? size <= part.out_size : size == part.out_size;
  if (part.out && fits && (part.form_blocks.empty() || recipe_->expects(part.forms))) return;
  bases_[buffer] = (part.own = os::allocate(size)).get();
}

}  // namespace coterie
