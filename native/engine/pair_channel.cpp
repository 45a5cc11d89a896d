#include "engine/pair_channel.hpp"

#include <algorithm>

namespace coterie {
namespace {

using shm::RankSegment;

// In a header's `flags`, above those of the engines. A Place lies behind the header.
constexpr std::uint32_t kInPool = 1u << 31, kInPieces = 1u << 30;
struct Place {
  std::uint64_t offset, size;
};

constexpr std::size_t kLine = 64;
constexpr std::size_t kLeastChunk = 2 << 10;
// With more ranks on a host, a pair buffer has left the cache by the time that it is used again.
constexpr int kMostWithPairBuffers = 8;

std::atomic<std::uint32_t>& is_released(std::byte* payload) {
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(payload - kLine);
}

RankSegment::Pool pool_of(PairChannels::Role role) { return static_cast<RankSegment::Pool>(role); }

PairChannels::Role opposite(PairChannels::Role role) {
  using enum PairChannels::Role;
  return role == kMessages ? kMessages : role == kOrigin ? kTarget : kOrigin;
}

std::uint32_t bell_of(PairChannels::Role role) {
  if (role == PairChannels::kMessages) return Doorbell::bit_of(kMessageChannel);
  return role == PairChannels::kOrigin ? Doorbell::kOrigin : Doorbell::kTarget;
}

std::shared_ptr<GroupHealth> health_of(ControlPlane& control, std::uint64_t channel) {
  std::lock_guard lock(control.mutex);
  return control.health(channel);
}

// `local_size` is 0 for a rank on another host, here and below.
std::size_t ring_for(PairChannels::Role role, int local_size, int world_size) {
  if (local_size > RankSegment::kMostWithRings) return 0;
  if (local_size == 0 && role != PairChannels::kMessages) return 1 << 20;
  return std::clamp<std::size_t>(std::bit_floor((8u << 20) / world_size), 256 << 10, 1 << 20);
}

std::size_t chunk_for(PairChannels::Role role, int local_size, int world_size) {
  const std::size_t ring = ring_for(role, local_size, world_size);
  if (role != PairChannels::kMessages) {
    return ring ? ring / 4 : RankSegment::size_of(pool_of(role), local_size) / 8;
  }
  return ring ? std::min<std::size_t>(ring / 4, 128 << 10) : local_size <= 4 ? 128 << 10 : 64 << 10;
}

Channel::Capacity capacity_for(PairChannels::Role role, int local_size, int world_size,
                               bool is_self) {
  const bool has_pair_buffers = role == PairChannels::kMessages && !is_self && local_size > 0 &&
                                local_size <= kMostWithPairBuffers;
  // With sixteen slots, a channel takes one page.
  const std::size_t slots = std::bit_floor(2048u / std::max(local_size, 1));
  return {std::clamp<std::size_t>(slots, 16, PairChannel::kMostSlots),
          ring_for(role, local_size, world_size),
          has_pair_buffers ? chunk_for(role, local_size, world_size) : 0};
}

}  // namespace

PairChannels::PairChannels(ControlPlane& control, Role role)
    : control_(control),
      local_(control.local_links()),
      role_(role),
      pool_(local_.own().pool(pool_of(role))),
      free_(pool_.size()),
      room_(pool_.size()) {}

std::uint64_t PairChannels::id_for(int rank) const {
  if (role_ == kMessages) return kMessageChannel;
  return (control_.rank() < rank) == (role_ == kOrigin) ? kUpwardChannel : kDownwardChannel;
}

// A rank on another host can send only once it has a stream.
void PairChannels::find_streams() {
  const bool is_first = std::exchange(news_, control_.news()) == 0;
  std::lock_guard lock(control_.mutex);
  const std::shared_ptr<GroupHealth> below = control_.health(id_for(-1));
  const std::shared_ptr<GroupHealth> above = control_.health(id_for(control_.size()));
  const std::size_t dialed = below->dialed.size() + above->dialed.size();
  if (std::exchange(dialed_, dialed) == dialed && !is_first) return;
  polled_.assign(below->dialed.begin(), below->dialed.lower_bound(control_.rank()));
  polled_.insert(polled_.end(), above->dialed.upper_bound(control_.rank()), above->dialed.end());
  for (int index = 0; pool_.empty() && index < local_.size(); ++index) {
    polled_.push_back(local_.rank_at(index));
  }
}

std::vector<int> PairChannels::holders() const {
  std::vector<int> ranks;
  for (const PairChannel* holder : holders_) ranks.push_back(holder->rank_);
  return ranks;
}

PairChannel::PairChannel(PairChannels& all, int rank)
    : PairChannel(all, rank, all.control_.peer(rank).local ? all.local_.size() : 0) {}

PairChannel::PairChannel(PairChannels& all, int rank, int local_size)
    : all_(all),
      rank_(rank),
      is_pooled_(local_size > RankSegment::kMostWithRings),
      rings_itself_(is_pooled_ || (local_size > 0 && all.role_ != PairChannels::kMessages)),
      chunk_(chunk_for(all.role_, local_size, all.control_.size())),
      far_bell_(bell_of(opposite(all.role_))),
      channel_(
          all.control_, health_of(all.control_, all.id_for(rank)), {rank},
          capacity_for(all.role_, local_size, all.control_.size(), rank == all.control_.rank()),
          &traffic_) {
  channel_.set_bells(bell_of(all.role_), far_bell_);
  if (rings_itself_) channel_.mute_posts();
}

void PairChannel::open() {
  if (is_open()) [[likely]]
    return;
  if (is_pooled_ && !all_.is_reserved_) {
    os::reserve(*all_.local_.own_descriptor(),
                RankSegment::offset_of(pool_of(all_.role_), all_.local_.size()), all_.pool_.size());
    all_.is_reserved_ = true;
  }
  channel_.open();
}

// An idle target sleeps with no tick, so the look for a sleeper must not pass the post or the flag.
void PairChannel::ring() {
  const RankSegment& theirs = channel_.segment(0);
  if (is_pooled_ && all_.role_ != PairChannels::kTarget) {
    const bool is_message = all_.role_ == PairChannels::kMessages;
    theirs.raise(is_message ? RankSegment::kSentMessages : RankSegment::kSentRequests,
                 all_.local_.own_index());
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (theirs.doorbell().has_sleeper(far_bell_)) theirs.doorbell().ring(far_bell_);
}

std::size_t PairChannel::fair_chunk() const {
  if (!is_pooled_ || channel_.has_pair_buffer(0, chunk_)) return chunk_;
  const std::size_t share = all_.pool_.size() / 8 / std::max<std::size_t>(all_.holders_.size(), 1);
  return std::clamp(std::bit_floor(share), kLeastChunk, chunk_);
}

Channel::Room PairChannel::reserve_pooled(std::size_t size) {
  if (spilled_) return {};
  if (size <= shm::kInlineBytes || channel_.has_pair_buffer(0, size)) {
    return channel_.reserve(kPeer, size);
  }
  if (!channel_.reserve(kPeer, 0).data) return {};
  if (std::byte* const payload = find_block(size))
    return source_ = Source::kPool, Channel::Room{payload, true};
  if (!blocks_.empty()) return {};  // This channel's own reader will make room, and ring.
  source_ = Source::kHeap;
  heap_room_ = os::allocate(size);
  return {heap_room_.get(), true};
}

// A channel gets no more than it leaves free, so readers that stall take ever less of the pool.
std::byte* PairChannel::find_block(std::size_t size) {
  size = round_up(kLine + size, shm::kApart);
  const auto find = [&] {
    return held_ + 2 * size <= all_.room_ ? all_.free_.find(size) : std::nullopt;
  };
  std::vector<PairChannel*>& holders = all_.holders_;
  reclaim();
  if (!holders.empty()) holders[++all_.turn_ % holders.size()]->reclaim();
  std::optional<std::uint64_t> offset = find();
  // Backwards, since a channel that lets go of its last block leaves the list.
  for (std::size_t i = holders.size(); !offset && blocks_.empty() && i > 0; offset = find()) {
    holders[--i]->reclaim();
  }
  if (!offset) return nullptr;
  found_ = {*offset, size};
  return &all_.pool_[*offset + kLine];
}

void PairChannel::reclaim(bool all) {
  while (!blocks_.empty()) {
    const auto [offset, size] = blocks_.front();
    if (!all && !is_released(&all_.pool_[offset + kLine]).load(std::memory_order_acquire)) return;
    all_.free_.give_back(offset, size);
    all_.room_ += size, held_ -= size;
    blocks_.pop_front();
    if (blocks_.empty()) std::erase(all_.holders_, this);
  }
}

// `header.size` bytes lie in the block that was last found.
void PairChannel::post_block(Header header) {
  if (blocks_.empty()) all_.holders_.push_back(this);
  blocks_.push_back(found_);
  all_.free_.take(found_.offset, found_.size);
  all_.room_ -= found_.size, held_ += found_.size;
  is_released(&all_.pool_[found_.offset + kLine]).store(false, std::memory_order_relaxed);
  const Place place{found_.offset + kLine, header.size};
  header.flags |= kInPool, header.size = sizeof place;
  channel_.post(kPeer, header, reinterpret_cast<const std::byte*>(&place));
}

void PairChannel::post_pooled(const Header& header) {
  if (source_ == Source::kPool) return post_block(header);
  spilled_ = std::move(heap_room_);
  unsent_ = {spilled_.get(), header.size};
  const Place place{0, header.size};
  Header first = header;
  first.flags |= kInPieces, first.size = sizeof place;
  channel_.post(kPeer, first, reinterpret_cast<const std::byte*>(&place));
  send_pieces();
}

void PairChannel::send_pieces() {
  const std::size_t before = unsent_.size();
  while (!unsent_.empty() && channel_.reserve(kPeer, 0).data) {
    std::uint32_t size = std::min(unsent_.size(), std::max(all_.room_ / 8, kLeastChunk));
    if (std::byte* const payload = find_block(size)) {
      copy_bytes(payload, unsent_.data(), size);
      post_block({.size = size});
    } else {
      size = std::min<std::size_t>(size, shm::kInlineBytes);
      channel_.post(kPeer, {.size = size}, unsent_.data());
    }
    unsent_ = unsent_.subspan(size);
  }
  if (unsent_.empty()) spilled_.reset();
  if (unsent_.size() < before) activity_ += before - unsent_.size(), ring();
}

void PairChannel::give_up() {
  spilled_.reset();
  // A rank that only can't be understood may still be reading.
  if (all_.control_.peer(rank_).end->cause != Cause::kUnreachable) reclaim(true);
}

const Header* PairChannel::pooled_header() {
  while (!arrived_) {
    const Header* const next = channel_.header(0);
    if (!next || (!joined_ && !(next->flags & (kInPool | kInPieces)))) return next;
    if (joined_) {
      const os::Bytes piece =
          next->flags & kInPool ? payload_in_pool() : os::Bytes(channel_.payload(0), next->size);
      if (piece.size() > missing_.size()) throw BadFrame();
      copy_bytes(missing_.data(), piece.data(), piece.size());
      missing_ = missing_.subspan(piece.size());
      activity_ += piece.size();
      release_slot();
      if (missing_.empty()) arrived_ = joined_.get();
      continue;
    }
    current_ = *next;
    current_.flags &= ~(kInPool | kInPieces);
    if (next->flags & kInPool) {
      const os::Bytes payload = payload_in_pool();
      current_.size = payload.size(), arrived_ = payload.data();
    } else {
      Place place;
      std::memcpy(&place, channel_.payload(0), sizeof place);
      current_.size = place.size;
      joined_ = os::allocate(current_.size);
      missing_ = {joined_.get(), current_.size};
      ++activity_;
      release_slot();
    }
  }
  return &current_;
}

std::span<std::byte> PairChannel::payload_in_pool() {
  const std::span pool = channel_.segment(0).pool(pool_of(opposite(all_.role_)));
  Place place;
  std::memcpy(&place, channel_.payload(0), sizeof place);
  if (place.offset > pool.size() || place.size > pool.size() - place.offset) throw BadFrame();
  in_pool_ = pool.data() + place.offset;
  return {in_pool_, place.size};
}

// The block goes first, since releasing the slot is what wakes a sender that waits for either.
void PairChannel::release_slot() {
  if (in_pool_)
    is_released(std::exchange(in_pool_, nullptr)).store(true, std::memory_order_release);
  channel_.release(0);
}

void PairChannel::release_pooled() {
  arrived_ = nullptr;
  joined_ ? joined_.reset() : release_slot();
}

}  // namespace coterie
