// The message engine's way out.
#include <system_error>

#include "engine/messages.hpp"

namespace coterie {
namespace {

// A larger eager message to a rank on this host travels in chunks, so that the receiver copies one
// out while the sender copies the next in.
constexpr std::size_t kLargestWhole = 24 << 10, kEagerChunk = 16 << 10;

}  // namespace

void Messages::begin_send(Message& send) {
  // The caller has just looked for signals, so what can leave at once needs no commit.
  const bool needs_commit = std::exchange(send.needs_commit, false);
  Peer& peer = engage(send.rank);
  const bool to_self = send.rank == control_.rank();
  if (to_self && !send.is_synchronous) return send_to_self(send, needs_commit);
  peer.expects_delivery = true;
  peer.unsent.push_back(send);
  while (send_some(peer) && send.list == &peer.sending && send.price) {
  }
  // A later send to itself must not overtake this one.
  while (to_self && !send.announced && open(peer)) receive_one(peer), send_some(peer);
  while (to_self && receive_one(peer)) {
  }
  if (!send.is_done()) send.needs_commit = needs_commit;
}

void Messages::send_to_self(Message& send, bool needs_commit) {
  const Selector selector{send.membership->health->id, send.summary.number, send.rank};
  Envelope envelope{{}, selector, ++arrivals_, send.descriptor, send.size};
  if (!needs_commit || send.size <= kLargestEager) {
    arrive(envelope, send.data);
    return finish(send);
  }
  // A signal can come during the copying. So the data counts as on its way until the commit.
  Peer& self = engage(send.rank);
  envelope.transfer = send.transfer = ++self.transfers;
  envelope.is_accepted = true;
  envelope.data = os::allocate(send.size);
  envelope.moved = send.size;
  copy_bytes(envelope.data.get(), send.data, send.size);
  arrive(envelope, envelope.data.get());
  self.uncommitted.push_back(send);
  send.needs_commit = true, send.awaits_commit = true;
}

// Sets aside a send that needs a commit. Later ones may pass it, since they were made before it
// returned.
bool Messages::holds_back(Peer& peer, Message& send) {
  if (!send.needs_commit) return false;
  move_to(peer.uncommitted, send);
  send.awaits_commit = true;
  count_move();
  wake_waiters();
  return true;
}

void Messages::commit(Message& send) {
  const auto lock = enter();
  send.awaits_commit = false;
  if (send.is_done()) return;
  Peer& peer = engage(send.rank);
  if (send.rank == control_.rank() && !send.is_synchronous) {
    if (Message* const receive = find(peer.receives, send.transfer)) finish(*receive);
    if (Envelope* const envelope = find(peer.envelopes, send.transfer)) {
      envelope->filled = true, --peer.filling;
    }
    finish(send);
    return update_idle();
  }
  List<Message>& list = send.announced ? peer.sending : peer.unsent;
  unlink(send), list.push_front(send);
  send.needs_commit = false;
  try {
    while (list.front() == &send && send_some(peer)) count_move();
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
  send.needs_commit = true;
  update_idle();
}

// A rank that is out of descriptors holds its messages up until that passes.
bool Messages::open(Peer& peer) try {
  peer.channel.open();
  return true;
} catch (const std::system_error& error) {
  if (!os::is_shortage(error.code().value())) throw;
  return false;
}

bool Messages::send_some(Peer& peer) {
  if (!peer.has_more() && !peer.stuck) return false;
  if (!open(peer)) return peer.stuck = true, false;
  const std::uint64_t activity = peer.channel.activity();
  if (peer.channel.has_backlog()) peer.channel.flush();
  const bool sent = peer.has_more() && send_next(peer);
  if (sent || peer.channel.activity() != activity) peer.nudged = false;
  peer.stuck = (!sent && peer.has_more()) || peer.channel.has_backlog();
  return sent;
}

void Messages::post(Peer& peer, const Header& header, const std::byte* payload) {
  peer.channel.post(header, payload);
  std::atomic<std::uint64_t>& count = control_.peer(peer.rank).messages_sent;
  count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

bool Messages::send_next(Peer& peer) {
  if (!peer.notes.empty()) {
    const Channel::Room room = peer.channel.reserve(0);
    if (!room.data) return false;
    post(peer, peer.notes.front(), room.data);
    return peer.notes.pop_front(), true;
  }
  if (const Piece* const piece = peer.pieces.front()) {
    return send_piece(peer, piece->group, piece->header, piece->payload()) && peer.pieces.pop();
  }
  return peer.unsent.empty() ? send_data(peer) : send_envelope(peer);
}

bool Messages::send_piece(Peer& peer, std::uint64_t group, const Header& header,
                          const std::byte* payload) {
  const std::uint32_t size = sizeof header + header.size;
  const Channel::Room room = peer.channel.reserve(size);
  if (!room.data) return false;
  std::memcpy(room.data, &header, sizeof header);
  copy_bytes(room.data + sizeof header, payload, header.size);
  post(peer, {.flags = kCollective, .signature = group, .size = size}, room.data);
  return true;
}

bool Messages::send_data(Peer& peer) {
  Message& send = *peer.sending.front();
  std::size_t most = peer.channel.fair_chunk();
  if (send.price && peer.channel.is_local()) most = std::min(most, kEagerChunk);
  const std::uint32_t size = std::min(most, send.size - send.moved);
  const bool is_last = send.moved + size == send.size;
  const Channel::Room room = peer.channel.reserve(size);
  if (!room.data || (is_last && holds_back(peer, send))) return false;
  const std::byte* data = send.data + send.moved;
  if (room.needed) peer.channel.fill(room, std::exchange(data, room.data), size);
  post(peer, {0, kData, send.transfer, is_last ? send.price : 0, size}, data);
  send.moved += size;
  if (is_last) finish(send);
  return true;
}

bool Messages::send_envelope(Peer& peer) {
  Message& send = *peer.unsent.front();
  const std::string_view descriptor = send.descriptor;
  const std::size_t price = cost(descriptor.size(), send.size);
  const bool is_small = send.size <= kLargestEager && !send.is_synchronous;
  if (is_small && peer.spent + price > credit_) {
    // Credit that has come back is still in the channel if nothing here was listening.
    for (std::size_t most = kDepth; most > 0 && receive_one(peer); --most) {
    }
  }
  const bool is_eager = is_small && peer.spent + price <= credit_;
  const bool is_whole = is_eager && (send.size <= kLargestWhole || !peer.channel.is_local());
  Transfer transfer{peer.transfers + 1, send.size};
  if (send.size > kLargestEager && peer.channel.is_local() && peer.rank != control_.rank()) {
    transfer.address = reinterpret_cast<std::uintptr_t>(send.data);
  }
  const os::Bytes rest = is_whole ? os::Bytes(send.data, send.size)
                                  : std::as_bytes(std::span(&transfer, 1)).first(transfer.length());
  const std::uint32_t size = descriptor.size() + rest.size();
  const Channel::Room room = peer.channel.reserve(size);
  if (!room.data || (is_whole && holds_back(peer, send))) return false;

  if (!is_whole) peer.sends.emplace(send.transfer = ++peer.transfers, &send);
  copy_short(room.data, descriptor.data(), descriptor.size());
  copy_bytes(room.data + descriptor.size(), rest.data(), rest.size());
  const Packet packet = is_whole ? kWhole : is_eager ? kStreamed : kEnvelope;
  post(peer,
       {static_cast<std::uint32_t>(descriptor.size()), packet, send.membership->health->id,
        static_cast<std::uint64_t>(send.summary.number), size},
       room.data);
  if (is_eager) peer.spent += send.price = price;
  if (is_whole) return finish(send), true;
  send.announced = true;
  move_to(is_eager ? peer.sending : peer.unaccepted, send);
  if (is_small && !is_eager) {
    // The credit may be held by messages that the peer would drop if it read its channel.
    if (!std::exchange(peer.starved, true)) peer.reminder = {};
    next_look_ = std::min(next_look_, std::max(os::now() + kMillisecond, rests_until_));
  }
  return true;
}

// The small messages that went as envelopes for lack of credit needn't wait for a receive any more.
void Messages::on_credit(Peer& peer, std::size_t credit) {
  peer.spent -= credit;
  for (Message* next = peer.unaccepted.front(); peer.starved && next;) {
    Message& send = *std::exchange(next, next->next);
    if (send.size > kLargestEager || send.is_synchronous) continue;
    const std::size_t price = cost(send.descriptor.size(), send.size);
    if (peer.spent + price > credit_) return;
    peer.spent += send.price = price;
    move_to(peer.sending, send);
  }
  peer.starved = false;
}

}  // namespace coterie
