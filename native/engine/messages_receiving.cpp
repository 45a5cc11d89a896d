// The message engine's way in.
#include "engine/messages.hpp"

namespace coterie {
namespace {

// Between pulls of this much, the other messages, deadlines and signals get their turn.
constexpr std::size_t kLongestPull = 1 << 20;

}  // namespace

bool Messages::receive_one(Peer& peer) {
  const Header* const next = peer.channel.header();
  if (!next) return false;
  const Header header = *next;
  if (header.flags == kData) return receive_data(peer, header);
  const std::byte* const payload = peer.channel.payload();
  if (!payload) return false;
  switch (header.flags) {
    case kWhole:
    case kEnvelope:
    case kStreamed:
      on_envelope(peer, header, payload);
      break;
    case kAccept:
      if (Message* send = find(peer.sends, header.signature);
          send && send->list == &peer.unaccepted) {
        if (header.total > send->size) throw BadFrame();
        send->moved = header.total;
        move_to(peer.sending, *send);
      }
      break;
    case kRetract:
      on_retract(peer, header.signature);
      repay(peer.rank, header.total);
      break;
    case kCredit:
      on_credit(peer, header.total);
      break;
    case kCollective:
    case kConsumed:
      on_collective(peer, header, payload);
  }
  peer.channel.release();
  return true;
}

// Data that is for neither a receive nor an envelope, as after a close, is read and dropped.
bool Messages::receive_data(Peer& peer, const Header& header) {
  Message* const receive = find(peer.receives, header.signature);
  Envelope* const envelope = receive ? nullptr : find(peer.envelopes, header.signature);
  if (envelope && envelope->filled) throw BadFrame();
  if (envelope && !envelope->data) {
    if (envelope->size > kLargestEager) throw BadFrame();  // only a small one comes unasked
    envelope->data = os::allocate(envelope->size);
    peer.filling += !std::exchange(envelope->is_accepted, true);
  }
  std::byte* into = nullptr;
  const auto aim = [&](std::byte* start, std::size_t size, std::size_t moved) {
    if (header.size > size - moved) throw BadFrame();
    into = start + moved;
  };
  if (receive) aim(receive->received(), receive->arrived_size, receive->moved);
  if (envelope) aim(envelope->data.get(), envelope->size, envelope->moved);
  const std::byte* const payload = peer.channel.payload(into);
  if (!payload) return false;

  if (into && payload != into) {
    const bool is_timed =
        receive && receive->arrived_size > kLargestEager && peer.channel.is_local();
    const Nanos start = is_timed ? os::now() : 0;
    copy_bytes(into, payload, header.size);
    if (is_timed)
      costs_.note(receive->arrived_size, CopyCosts::kShared, header.size, os::now() - start);
  }
  if (envelope) {
    envelope->price = header.total;
    envelope->filled = (envelope->moved += header.size) == envelope->size;
    peer.filling -= envelope->filled;
  } else {
    repay(peer.rank, header.total);
  }
  if (receive && (receive->moved += header.size) == receive->arrived_size) finish(*receive);
  peer.channel.release();
  return true;
}

// Takes a step in the oldest pull, and accepts the transfer once there is no more to gain by one.
// The sender then sends the rest, as when the receive has given up meanwhile, or a read has failed.
bool Messages::pull_some(Peer& peer) {
  // A retraction may be waiting, and then the sender's memory has other uses by now.
  for (std::size_t most = kDepth; most > 0 && receive_one(peer); --most) {
  }
  Pull& pull = peer.pulls.front();
  Message* const receive = find(peer.receives, pull.transfer);
  if (receive && (pull.moved || begins_pull(peer, receive->arrived_size))) {
    const std::size_t size = receive->arrived_size;
    const std::span into(receive->received() + pull.moved,
                         std::min(size - pull.moved, kLongestPull));
    const Nanos start = os::now();
    const std::size_t got = os::read_process(*peer.process, pull.address + pull.moved, into);
    costs_.note(size, CopyCosts::kPulled, got, os::now() - start);
    receive->moved = pull.moved += got;
    if (got == into.size() && pull.moved < size) return true;
  }
  peer.notes.push_back({.flags = kAccept, .signature = pull.transfer, .total = pull.moved});
  peer.pulls.erase(peer.pulls.begin());
  return true;
}

// A rank that only receives gains nothing, since the sender's core copies beside its own.
bool Messages::begins_pull(Peer& peer, std::size_t size) {
  bool sends = false;
  active_.for_each(
      [&](int rank) { sends |= !peers_[rank]->sends.empty() && peers_[rank]->channel.is_local(); });
  if (!sends) return false;
  if (!peer.process) peer.process = control_.local_links().readable_process(peer.rank);
  return *peer.process && costs_.choose(size) == CopyCosts::kPulled;
}

void Messages::on_envelope(Peer& peer, const Header& header, const std::byte* payload) {
  const std::size_t described = header.call, rest = header.size - described;
  if (described > std::min<std::size_t>(kLongestDescriptor, header.size)) throw BadFrame();
  const Selector selector{header.signature, static_cast<std::int64_t>(header.total), peer.rank};
  Envelope envelope{{}, selector, ++arrivals_, {}, rest};
  envelope.descriptor.assign({reinterpret_cast<const char*>(payload), described});
  if (header.flags == kWhole) {
    envelope.price = cost(described, rest);
  } else {
    Transfer transfer{};
    std::memcpy(&transfer, payload + described, std::min(rest, sizeof transfer));
    if (rest != transfer.length()) throw BadFrame();
    if (transfer.address && (!peer.channel.is_local() || transfer.size <= kLargestEager))
      throw BadFrame();
    envelope.transfer = transfer.number, envelope.size = transfer.size;
    envelope.address = transfer.address;
    envelope.is_accepted = header.flags == kStreamed;
    const bool is_known =
        peer.envelopes.contains(transfer.number) || peer.receives.contains(transfer.number);
    if (!transfer.number || is_known) throw BadFrame();
  }
  if (header.flags != kEnvelope && envelope.size > kLargestEager) throw BadFrame();
  arrive(envelope, envelope.transfer ? nullptr : payload + described);
}

// The send timed out or was interrupted, so a receive that had matched it listens again.
void Messages::on_retract(Peer& peer, std::uint64_t transfer) {
  if (Envelope* const envelope = find(peer.envelopes, transfer)) discard(*envelope);
  Message* const receive = find(peer.receives, transfer);
  if (!receive) return;
  peer.receives.erase(std::exchange(receive->transfer, 0));
  unlink(*receive);
  receive->own.reset();
  receive->moved = 0;
  if (receive->summary.peer < 0) receive->rank = -1;
  listen(*receive);
}

void Messages::on_collective(Peer& peer, const Header& header, const std::byte* payload) {
  auto group = inbound_.find(header.signature);
  if (group == inbound_.end()) {
    std::lock_guard lock(control_.mutex);
    if (control_.has_closed(header.signature)) return;
    group = inbound_.try_emplace(header.signature).first;
  }
  Inbound& inbound = group->second[peer.rank];
  if (header.flags == kConsumed) {
    inbound.round = header.call, inbound.consumed = header.total;
  } else {
    Header inner;
    if (header.size < sizeof inner) throw BadFrame();
    std::memcpy(&inner, payload, sizeof inner);
    if (inner.size != header.size - sizeof inner || inner.location != Location::kInline) {
      throw BadFrame();
    }
    inbound.pieces.push_back(*Piece::make(0, inner, payload + sizeof inner).release());
  }
  // Whoever waits for it may be asleep, on a socket that this thread has just emptied.
  if (!peer.channel.is_local()) wake_waiters();
}

// `data` is what there is of it so far. The envelope is moved from if it has to wait.
void Messages::arrive(Envelope& envelope, const std::byte* data) {
  while (Message* const receive = posted_.selecting(envelope.selector)) {
    if (match(*receive, envelope, data)) return;
  }
  if (const std::uint64_t news = control_.news();
      open_group_ != std::pair(envelope.selector.group, news)) {
    std::unique_lock lock(control_.mutex);
    if (control_.has_closed(envelope.selector.group)) return repay(envelope.from(), envelope.price);
    open_group_ = {envelope.selector.group, news};
  }
  if (!envelope.transfer) {
    envelope.data = os::allocate(envelope.size);
    copy_bytes(envelope.data.get(), data, envelope.size);
  }
  Envelope& kept = *new Envelope(std::move(envelope));
  Peer& peer = engage(kept.from());
  peer.filling += kept.is_filling();
  unexpected_.insert(kept);
  if (kept.transfer) peer.envelopes.emplace(kept.transfer, &kept);
}

void Messages::search(Message& receive) {
  Envelope* const envelope = unexpected_.selected_by(receive.selector);
  if (envelope && match(receive, *envelope, envelope->data.get())) discard(*envelope);
}

void Messages::discard(Envelope& envelope) {
  Peer& peer = engage(envelope.from());
  if (envelope.transfer) peer.envelopes.erase(envelope.transfer);
  peer.filling -= envelope.is_filling();
  unexpected_.erase(envelope);
  delete &envelope;
}

// Takes a receive or probe off the posted ones. Returns whether that uses the envelope up.
bool Messages::match(Message& receive, Envelope& envelope, const std::byte* data) {
  const bool probes = receive.action() == Action::kProbe;
  receive.unfit = !probes && !receive.expects(envelope.descriptor);
  receive.member = receive.membership->member_of(envelope.from());
  if (receive.member < 0) throw BadFrame();
  receive.tag = envelope.selector.tag;
  receive.arrival = envelope.order;
  receive.arrived = envelope.descriptor;
  receive.arrived_size = envelope.size;
  if (probes || receive.unfit) return finish(receive), false;

  const bool fits =
      receive.may_be_shorter ? envelope.size <= receive.size : envelope.size == receive.size;
  if (!receive.data || !fits) {
    receive.own = envelope.data ? std::move(envelope.data) : os::allocate(envelope.size);
  }
  std::byte* const into = receive.received();
  if (!envelope.transfer || envelope.filled) {
    if (into != data) copy_bytes(into, data, envelope.size);
    repay(envelope.from(), envelope.price);
    return finish(receive), true;
  }
  Peer& peer = engage(envelope.from());
  peer.receives.emplace(envelope.transfer, &receive);
  move_to(peer.receiving, receive);
  receive.rank = peer.rank, receive.transfer = envelope.transfer, receive.moved = envelope.moved;
  if (!envelope.is_accepted && envelope.address) {
    peer.pulls.push_back({envelope.transfer, envelope.address});
  } else if (!envelope.is_accepted) {
    peer.notes.push_back({.flags = kAccept, .signature = envelope.transfer});
  } else if (data && into != data) {
    copy_bytes(into, data,
               std::min(envelope.moved + peer.channel.chunk(), envelope.size));  // as in salvage
  }
  return true;
}

void Messages::repay(int rank, std::size_t price) {
  Peer& peer = engage(rank);
  if ((peer.owed += price) < credit_ / 4) return;
  peer.notes.push_back({.flags = kCredit, .total = std::exchange(peer.owed, 0)});
}

}  // namespace coterie
