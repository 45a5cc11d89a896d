#include "engine/multiplexed_channel.hpp"

namespace coterie {
namespace {

// Rough figures, which only decide how soon a group gets a channel of its own.
constexpr Nanos kForEachMessage = 200, kBytesInANanosecond = 2;
// What is read at a time, since a living rank could send for ever.
constexpr int kMostRead = 64;

}  // namespace

// Those marked noinline would bring the whole message engine into each of the executor's steps.

MultiplexedChannel::MultiplexedChannel(Messages& messages, Membership& group, std::size_t depth)
    : messages_(messages), group_(group), depth_(depth), routes_(group.size()) {}

MultiplexedChannel::Route& MultiplexedChannel::route_to(int member) {
  Route& route = routes_[member];
  if (std::exchange(route.round, round_) != round_) route.sent = route.consumed = 0;
  return route;
}

template <class Done>
void MultiplexedChannel::read_until(int member, Done done) {
  if (member == group_.member) return;
  Messages::Peer& peer = peer_of(member);
  const std::uint64_t before = peer.channel.activity();
  int count = 0;
  while (count < kMostRead && !done() && messages_.receive_one(peer)) ++count;
  // Only this group's count as its progress, but a full batch may have more behind it.
  activity_ += (count == kMostRead) + (peer.channel.activity() - before);
  if (count || peer.has_more()) write_all(peer);
}

void MultiplexedChannel::write_all(Messages::Peer& peer) {
  const std::uint64_t before = peer.channel.activity();
  const std::size_t waiting = peer.pieces.size();
  while (messages_.send_some(peer) && !(peer.pieces.empty() && peer.notes.empty())) {
  }
  activity_ += (waiting - peer.pieces.size()) + (peer.channel.activity() - before);
  messages_.count_move();
  messages_.update_idle();
}

// A receiver reports each `depth` messages that it has read, so twice as many may be unreported.
// That bounds what waits on its heap. No rank is more than one round ahead of another.
[[gnu::noinline]] Channel::Room MultiplexedChannel::reserve(std::span<const int> to,
                                                            std::size_t size) {
  for (const int member : to) {
    const Route& route = route_to(member);
    if (route.sent < 2 * depth_ || member == group_.member) continue;
    const auto lock = messages_.enter();
    const Messages::Inbound& inbound = inbound_from(member);
    const auto has_room = [&] {
      return inbound.round == round_ && route.sent - inbound.consumed < 2 * depth_;
    };
    read_until(member, has_room);
    if (!has_room()) return awaited_ = member, Channel::Room();
  }
  if (size <= sizeof small_scratch_) return {small_scratch_};
  if (!scratch_) scratch_ = os::allocate(kLargestPayload);
  return {scratch_.get()};
}

[[gnu::noinline]] void MultiplexedChannel::post(std::span<const int> to, const Header& header,
                                                const std::byte* payload) {
  const std::uint64_t id = group_.health->id;
  const auto lock = messages_.enter();
  for (const int member : to) {
    group_.collectives[member].sent += header.size;
    if (member == group_.member) {
      inbound_from(member).pieces.push_back(*Messages::Piece::make(id, header, payload).release());
      continue;
    }
    overhead_ += kForEachMessage + header.size / kBytesInANanosecond;
    Route& route = route_to(member);
    ++route.sent;
    if (!std::exchange(route.is_unsettled, true)) unsettled_.push_back(member);
    Messages::Peer& peer = peer_of(member);
    if (!peer.pieces.empty() || !messages_.open(peer) ||
        !messages_.send_piece(peer, id, header, payload)) {
      peer.pieces.push_back(*Messages::Piece::make(id, header, payload).release());
    } else if (!peer.channel.has_backlog()) {
      continue;
    }
    has_backlog_ = peer.stuck = true;
    messages_.update_idle();
  }
}

[[gnu::noinline]] const Header* MultiplexedChannel::header(int member) {
  Route& route = routes_[member];
  if (!route.current) {
    const auto lock = messages_.enter();
    Messages::Pieces& pieces = inbound_from(member).pieces;
    read_until(member, [&] { return !pieces.empty(); });
    route.current = pieces.pop();
  }
  if (!route.current) return awaited_ = member, nullptr;
  return &route.current->header;
}

[[gnu::noinline]] void MultiplexedChannel::release(int member) {
  Route& route = route_to(member);
  group_.collectives[member].received += route.current->header.size;
  route.current.reset();
  if (++route.consumed % depth_ != 0 || member == group_.member) return;
  const auto lock = messages_.enter();
  Messages::Peer& peer = peer_of(member);
  peer.notes.push_back({round_, Messages::kConsumed, group_.health->id, route.consumed});
  write_all(peer);
  if (!has_unsent(peer)) return;
  has_backlog_ = true;
  if (!std::exchange(route.is_unsettled, true)) unsettled_.push_back(member);
}

void MultiplexedChannel::flush() {
  const auto lock = messages_.enter();
  has_backlog_ = false;
  for (const int member : unsettled_) {
    Messages::Peer& peer = peer_of(member);
    if (!has_unsent(peer)) continue;
    write_all(peer);
    // That rank may be just as stuck on this one's channel.
    read_until(member, [] { return false; });
    has_backlog_ |= has_unsent(peer);
  }
}

bool MultiplexedChannel::settled() {
  if (!unsettled_.empty()) {
    const auto lock = messages_.enter();
    for (const int member : unsettled_) {
      Messages::Peer& peer = peer_of(member);
      if (peer.pieces.empty() && peer.channel.settled()) continue;
      return awaited_ = member, has_backlog_ = true, false;
    }
    // Only now, since a call that fails must not make the world's end wait for a frozen rank.
    for (const int member : unsettled_) peer_of(member).expects_delivery = true;
  }
  revoke();
  return true;
}

void MultiplexedChannel::revoke() {
  for (const int member : unsettled_) routes_[member].is_unsettled = false;
  unsettled_.clear();
  scratch_.reset();
}

bool MultiplexedChannel::is_cut(int member) const {
  const auto lock = messages_.enter();
  return peer_of(member).channel.is_cut();
}

Nanos MultiplexedChannel::quiet_after(int member) const {
  const auto lock = messages_.enter();
  return peer_of(member).channel.quiet_after();
}

void MultiplexedChannel::arm() {
  const auto lock = messages_.enter();
  const bool nudges = os::now() >= nudges_again_at_;
  if (nudges) nudges_again_at_ = os::now() + 20 * kMillisecond;
  const auto arm = [&](int member, bool unsettled) {
    Messages::Peer& peer = peer_of(member);
    peer.nudged &= !nudges;
    messages_.arm(peer, true);
    if (unsettled && !peer.stuck && !peer.channel.settled()) peer.channel.arm(true, true);
  };
  for (const int member : unsettled_) {
    if (member == awaited_ || peer_of(member).stuck) arm(member, true);
  }
  if (!routes_[awaited_].is_unsettled) arm(awaited_, false);
}

}  // namespace coterie
