#include "engine/messages.hpp"

#include <algorithm>
#include <bit>

namespace coterie {

Messages::Messages(ControlPlane& control)
    : Engine(Doorbell::bit_of(kMessageChannel)),
      control_(control),
      credit_(std::clamp(std::bit_floor((8u << 20) / control.size()), 256u << 10, 4u << 20)),
      channels_(control, PairChannels::kMessages),
      active_(control.size()) {
  for (int rank = 0; rank < control.size(); ++rank) {
    peers_.push_back(std::make_unique<Peer>(channels_, rank));
  }
}

// A thread that polls takes the lock again at once, and could keep out one that holds the GIL.
std::unique_lock<std::mutex> Messages::enter() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) ++knocking_, lock.lock(), --knocking_;
  return lock;
}

void Messages::submit(Message& message) {
  Membership& group = *message.membership;
  const Summary& summary = message.summary;
  const bool sends = message.action() == Action::kSend;
  message.rank = summary.peer < 0 ? -1 : group.ranks[summary.peer];

  const auto lock = enter();
  ++under_way_;
  if (sends) group.sends.store(group.sends + 1, std::memory_order_relaxed);
  if (SharedFailure failure = obstacle(message)) [[unlikely]]
    return finish(message, std::move(failure));
  try {
    if (sends) {
      begin_send(message);
    } else {
      const int wildcards =
          (message.rank < 0 ? Selector::kAnySource : 0) | (summary.flag ? Selector::kAnyTag : 0);
      message.selector =
          Selector{group.health->id, summary.number, message.rank}.widened(wildcards);
      message.order = ++posts_;
      listen(message);
    }
  } catch (const std::exception& error) {
    if (!message.is_done() && !message.list) drop(message, given_up(message, error.what()));
    fail_all(error.what());
  }
  update_idle();
  if (message.is_done()) return;
  message.start_clock(message.since = os::now());
  const Nanos soon = std::max(message.since + kMillisecond, rests_until_);
  next_look_ = std::min({next_look_, message.deadline, soon});
  if (drivers > 0) control_.doorbell().ring(bell);  // they may have more to watch now
}

// Why a message can't even begin. While no news comes, a sound group needs no second look.
SharedFailure Messages::obstacle(Message& message) {
  Membership& group = *message.membership;
  const std::uint64_t news = control_.news();
  if (group.was_sound_at == news) [[likely]]
    return nullptr;
  std::lock_guard lock(control_.mutex);
  const GroupHealth& health = *group.health;
  if (health.ending) return health.ending;
  if (health.departures.empty() && !control_.has_any_ended()) group.was_sound_at = news;
  if (message.action() != Action::kSend) return nullptr;
  const std::optional<Blame> end = absence(control_, health, message.rank);
  return end ? lost(message, {*end}) : nullptr;
}

Progress Messages::advance() {
  if (knocking_ > 0) os::yield();
  std::lock_guard lock(mutex_);
  try {
    bool moved = false;
    find_work();
    active_.for_each([&](int rank) { moved |= exchange(*peers_[rank]); });
    if (!moved) return update_idle(), Progress::kStalled;
  } catch (const std::exception& error) {
    fail_all(error.what());
    return Progress::kStalled;
  }
  count_move();
  update_idle();
  return Progress::kMoved;
}

void Messages::find_work() {
  if (peers_.empty()) return;  // the world has ended
  if (control_.has_drain_requests()) [[unlikely]] {
    std::lock_guard lock(control_.mutex);
    for (const int rank : control_.take_drain_requests()) engage(rank).draining = true;
  }
  if (listening_to_all_)
    channels_.find_senders([&](int rank) { engage(rank).may_have_sent = true; });
}

// Takes a step each way, and returns whether anything moved.
bool Messages::exchange(Peer& peer) {
  // Only a synchronous send puts a rank's channel to itself to use.
  if (peer.rank == control_.rank() && !peer.channel.is_open()) {
    return peer.draining = peer.may_have_sent = false;
  }
  const std::uint64_t activity = peer.channel.activity();
  bool moved = false;
  if (listens_to(peer)) {
    moved = receive_one(peer);
    if (!moved && peer.channel.activity() == activity) {
      peer.draining = false;
      peer.may_have_sent &= !peer.channel.is_quiet();
    }
  }
  // Its own envelopes leave first, so that the ranks pull at the same time.
  if (!peer.pulls.empty() && (peer.unsent.empty() || peer.stuck)) moved |= pull_some(peer);
  moved |= send_some(peer);
  return moved || peer.channel.activity() != activity;
}

// A message that nobody asks for stays in its channel, from where it can be copied just once.
bool Messages::listens_to(const Peer& peer) const {
  return listening_to_all_ || peer.listeners || peer.draining || !peer.unaccepted.empty() ||
         !peer.receiving.empty() || peer.filling;
}

void Messages::listen(Message& receive) {
  ++listeners(receive.rank);
  posted_.insert(receive);
  search(receive);
}

void Messages::unlink(Message& message) {
  if (posted_.contains(message)) {
    posted_.erase(message);
    --listeners(message.rank);
  } else if (message.list) {
    message.list->erase(message);
  }
}

void Messages::finish(Message& message, SharedFailure failure) {
  unlink(message);
  Membership& group = *message.membership;
  const bool sends = message.action() == Action::kSend;
  if (message.transfer) {
    Peer& peer = *peers_[message.rank];
    (sends ? peer.sends : peer.receives).erase(message.transfer);
  }
  if (sends) group.sends.store(group.sends - 1, std::memory_order_relaxed);
  if (!failure && !message.cancelled) {
    if (sends) {
      group.messages[message.summary.peer].sent += message.size;
    } else if (message.action() == Action::kReceive && !message.unfit) {
      group.messages[message.member].received += message.arrived_size;
      message.complete();
    }
  }
  message.finish(std::move(failure));
  --under_way_;
  Completions::add();
  if (drivers > 0) wake_waiters();
}

void Messages::wake_waiters() {
  if (control_.doorbell().has_sleeper(bell)) control_.doorbell().ring(bell);
}

void Messages::update_idle() {
  bool is_busy = under_way_ > 0;
  active_.retain([&](int rank) {
    const Peer& peer = *peers_[rank];
    is_busy |=
        peer.stuck || (peer.filling && !peer.silent) || !peer.notes.empty() || !peer.pulls.empty();
    return peer.listeners || peer.may_have_sent || peer.draining || peer.stuck || peer.filling ||
           peer.has_more() || !peer.unaccepted.empty() || !peer.receiving.empty() ||
           !peer.uncommitted.empty() || !peer.pulls.empty();
  });
  idle_.store(!is_busy, std::memory_order_release);
}

void Messages::arm() {
  std::lock_guard lock(mutex_);
  find_work();
  active_.for_each([&](int rank) { arm(*peers_[rank], listens_to(*peers_[rank])); });
}

void Messages::arm(Peer& peer, bool listens) {
  if (peer.stuck || listens) peer.channel.arm(listens, peer.stuck);
  if (!peer.stuck || std::exchange(peer.nudged, true)) return;
  std::lock_guard control_lock(control_.mutex);
  control_.request_drain(peer.rank);
  if (!peer.channel.is_short_of_pool() || os::now() < asks_holders_at_) return;
  // Messages that nobody has asked for yet have filled the pool. Their receivers have credit for
  // them.
  asks_holders_at_ = os::now() + 10 * kMillisecond;
  for (const int rank : channels_.holders()) remind(rank, os::now());
}

Messages::Piece::Owned Messages::Piece::make(std::uint64_t group, const Header& header,
                                             const std::byte* payload) {
  std::byte* const memory = os::allocate(sizeof(Piece) + header.size).release();
  copy_bytes(memory + sizeof(Piece), payload, header.size);
  return Owned(new (memory) Piece{{}, group, header});
}

Messages::Piece::Owned Messages::Pieces::pop() {
  Piece::Owned piece(front());
  if (piece) erase(*piece);
  return piece;
}

void Messages::Pieces::clear() {
  while (pop()) {
  }
}

}  // namespace coterie
