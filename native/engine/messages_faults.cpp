// The half of the message engine that ends the sends and receives that can't finish.
#include <algorithm>

#include "engine/messages.hpp"

namespace coterie {
namespace {

constexpr Nanos kBetweenLooks = 100 * kMillisecond;
// Only a link shows a cut, or that a rank closed a large group. So a receive from anyone that has
// waited this long opens one to every member.
constexpr Nanos kBeforeLinkingAll = kSecond;

}  // namespace

// `visit` may drop the message that it is given.
template <class Visit>
void Messages::for_each_message(Visit visit) {
  const auto visit_list = [&](const List<Message>& list) { list.for_each(visit); };
  visit_list(posted_.all());  // first, since dropping any other can move one of these on
  active_.for_each([&](int rank) {
    const Peer* const peer = peers_[rank].get();
    for (const List<Message>* list :
         {&peer->receiving, &peer->unsent, &peer->unaccepted, &peer->sending, &peer->uncommitted}) {
      visit_list(*list);
    }
  });
}

SharedFailure Messages::given_up(const Message& message, const std::string& why) const {
  return std::make_shared<Failure>(gave_up(control_.rank(), message, why));
}

void Messages::drop(Message& message, SharedFailure failure) {
  if (message.rank >= 0) {
    Peer& peer = engage(message.rank);
    if (message.announced) {
      peer.notes.push_back({0, kRetract, message.transfer, message.price});
    } else if (message.list == &peer.uncommitted && peer.rank == control_.rank()) {
      on_retract(peer, message.transfer);
    }
    const bool gives_up = failure->kind == Failure::Kind::kDeadline ||
                          failure->blames.front().cause == Cause::kGaveUp;
    if (message.list == &peer.receiving && gives_up) return salvage(message, std::move(failure));
  }
  finish(message, std::move(failure));
}

// The sender has been told to go ahead, and will take its message for delivered. So the message
// goes back among the envelopes, and the rest of it arrives there.
void Messages::salvage(Message& receive, SharedFailure failure) {
  const Selector selector{receive.selector.group, receive.tag, receive.rank};
  Envelope envelope{{},
                    selector,
                    receive.arrival,
                    receive.arrived,
                    receive.arrived_size,
                    receive.transfer,
                    true,
                    std::move(receive.own),
                    receive.moved};
  try {
    if (!envelope.data) {
      envelope.data = os::allocate(envelope.size);
      // A stream may have put some of the next chunk in place already.
      copy_bytes(envelope.data.get(), receive.data,
                 std::min(envelope.moved + peers_[receive.rank]->channel.chunk(), envelope.size));
    }
  } catch (const std::bad_alloc&) {
    failure = given_up(receive, "it ran out of memory, and its message is lost");
  }
  finish(receive, std::move(failure));
  if (envelope.data) arrive(envelope, envelope.data.get());
}

bool Messages::cancel(Message& message) {
  const auto lock = enter();
  if (!posted_.contains(message)) return false;
  message.cancelled = true;
  finish(message);
  update_idle();
  return true;
}

void Messages::limit(Message& message, Nanos timeout) {
  const auto lock = enter();
  if (message.is_done()) return;
  message.timeout = timeout, message.deadline = std::min(os::now() + timeout, kNever);
  next_look_ = std::min(next_look_, message.deadline);
}

void Messages::abandon(Message& message, const std::string& why) {
  const auto lock = enter();
  if (!message.is_done()) drop(message, given_up(message, why));
  update_idle();
}

void Messages::put_back(const Message& receive, const std::byte* data) {
  const auto lock = enter();
  Membership& group = *receive.membership;
  if (receive.failure) {
    if (receive.failure->kind != Failure::Kind::kLost || receive.summary.peer >= 0) return;
    for (const Blame& blame : receive.failure->blames) group.reported_dead.erase(blame.rank);
  } else if (receive.action() == Action::kReceive && !receive.unfit) {
    const Selector selector{group.health->id, receive.tag, group.ranks[receive.member]};
    Envelope envelope{{}, selector, receive.arrival, receive.arrived, receive.arrived_size};
    arrive(envelope, data);
    group.messages[receive.member].received += -receive.arrived_size;
    update_idle();
  }
}

std::vector<std::pair<int, std::int64_t>> Messages::waiting(const Membership& group,
                                                            std::size_t most) {
  const auto lock = enter();
  std::vector<std::pair<int, std::int64_t>> found;
  for (Envelope* each = unexpected_.all().front(); each && found.size() < most; each = each->next) {
    if (each->selector.group != group.health->id) continue;
    const std::pair entry(group.member_of(each->from()), each->selector.tag);
    if (std::ranges::find(found, entry) == found.end()) found.push_back(entry);
  }
  return found;
}

void Messages::fail_all(const std::string& why) {
  for_each_message([&](Message& message) { drop(message, given_up(message, why)); });
  active_.for_each([&](int rank) { peers_[rank]->draining = false; });
  update_idle();
}

// Needs the control plane's lock.
void Messages::remind(int rank, Nanos now) {
  Reminder& reminder = peers_[rank]->reminder;
  if (now < reminder.due) return;
  control_.request_drain(rank);
  reminder.due = now + reminder.pause;
  reminder.pause = std::min(reminder.pause + reminder.pause / 4, kSecond);
}

std::vector<Blame> Messages::undelivered(Nanos now) {
  const auto lock = enter();
  std::lock_guard control_lock(control_.mutex);
  std::vector<Blame> blames;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (!peers_[rank]->expects_delivery || peers_[rank]->channel.delivered()) continue;
    if (const std::optional<Blame>& end = control_.peer(rank).end; !end) {
      remind(rank, now);
      blames.push_back({rank, Cause::kSlow, ""});
    } else if (end->cause == Cause::kUnreachable) {
      blames.push_back(*end);
    }
  }
  return blames;
}

void Messages::forget(const Membership& group) {
  const auto lock = enter();
  const GroupHealth& health = *group.health;
  if (under_way_) {
    for_each_message([&](Message& message) {
      // A closed group's ending no longer changes.
      if (message.membership == &group) drop(message, health.ending);
    });
  }
  while (Envelope* const envelope = unexpected_.selected_by({health.id, 0, 0, Selector::kBoth})) {
    repay(envelope->from(), envelope->price);
    discard(*envelope);
  }
  std::lock_guard control_lock(control_.mutex);
  for (const int rank : group.ranks) {
    // Its messages that are still in a channel hold credit too.
    engage(rank).draining = true;
    // The program knows that it is lost, or has gone on without it.
    if (health.missed.contains(rank) && !health.departures.contains(rank)) {
      peers_[rank]->expects_delivery = false;
    }
  }
  update_idle();
}

void Messages::forget_collectives(const Membership& group) {
  const auto lock = enter();
  inbound_.erase(group.health->id);
  for (const int rank : group.ranks) {
    Pieces& pieces = peers_[rank]->pieces;
    pieces.for_each([&](Piece& piece) {
      if (piece.group == group.health->id) pieces.erase(piece), Piece::Free()(&piece);
    });
  }
  update_idle();
}

void Messages::shut() {
  const auto lock = enter();
  unexpected_.all().for_each([&](Envelope& envelope) { discard(envelope); });
  inbound_.clear();
  active_.retain([](int) { return false; });
  peers_.clear();
  update_idle();
}

Nanos Messages::supervise(Nanos now) {
  std::lock_guard lock(mutex_);
  if (peers_.empty()) return kNever;
  const std::uint64_t news = control_.news();
  if (std::exchange(news_, news) == news && now < next_look_) return next_look_;
  next_look_ = now + kBetweenLooks;
  // However many calls are under way, looking at them all takes a small share of the time.
  rests_until_ = now + under_way_ * 2 * kMicrosecond;

  try {
    collect_last_words(now);
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
  for_each_message([&](Message& message) {
    std::unique_lock control_lock(control_.mutex);
    SharedFailure failure = verdict(message, now);
    control_lock.unlock();
    if (failure) return drop(message, std::move(failure));
    next_look_ = std::min(next_look_, message.deadline);
  });
  std::unique_lock control_lock(control_.mutex);
  active_.for_each([&](int rank) {
    Peer& peer = *peers_[rank];
    peer.nudged = false;
    if ((peer.starved &= !peer.unaccepted.empty())) {
      remind(peer.rank, now);
      next_look_ = std::min(next_look_, std::max(peer.reminder.due, rests_until_));
    }
  });
  for (const int rank : control_.ended()) {
    Peer& peer = *peers_[rank];
    peer.notes.clear(), peer.pieces.clear(), peer.channel.give_up(), peer.stuck = false;
  }
  control_lock.unlock();
  update_idle();
  return next_look_;
}

// Reads what waits in the channels, so that no receive fails while its message is there.
void Messages::collect_last_words(Nanos now) {
  find_work();
  if (listening_to_all_) {
    std::lock_guard control_lock(control_.mutex);
    for (const int rank : control_.ended()) {
      if (!peers_[rank]->silent) engage(rank);
    }
  }
  active_.for_each([&](int rank) {
    Peer& peer = *peers_[rank];
    if (rank == control_.rank() || !listens_to(peer)) return;
    std::unique_lock control_lock(control_.mutex);
    const bool ended = control_.peer(rank).end.has_value();
    const Nanos ago = now - control_.peer(rank).ended_at;
    control_lock.unlock();
    std::size_t most = 2 * kDepth;  // a living rank could send for ever
    for (; most > 0 && listens_to(peer) && receive_one(peer); --most) count_move();
    const bool emptied = most > 0 && listens_to(peer);
    peer.silent |= ended && emptied && ago >= peer.channel.quiet_after();
    if (ended && !peer.silent) next_look_ = now + 10 * kMillisecond;
  });
}

// How a rank left, once all that it sent before has been read. Needs the control plane's lock.
std::optional<Blame> Messages::silenced(const GroupHealth& health, int rank) {
  std::optional<Blame> end = absence(control_, health, rank);
  if (!end) return {};
  const auto left = health.departures.find(rank);
  const bool read = left != health.departures.end() && !control_.peer(rank).was_altered
                        ? peers_[rank]->channel.received() >= left->second.messages
                        : end->cause == Cause::kUnreachable;
  if (read || peers_[rank]->silent) return end;
  next_look_ = std::min(next_look_, os::now() + 10 * kMillisecond);
  return {};
}

// Needs the control plane's lock.
SharedFailure Messages::verdict(const Message& message, Nanos now) {
  Membership& membership = *message.membership;
  GroupHealth& health = *membership.health;
  if (health.ending) return health.ending;

  // Once asked, a rank has a link on which it will say when it leaves.
  const auto link = [&](int rank) {
    if (!health.reports.contains(rank)) control_.ask(health, rank, now);
  };
  std::vector<Blame> gone, awaited;
  if (message.rank >= 0) {
    const bool sends = message.action() == Action::kSend;
    const auto end =
        sends ? absence(control_, health, message.rank) : silenced(health, message.rank);
    if (end && message.summary.peer < 0) membership.reported_dead.insert(message.rank);
    if (end) return lost(message, {*end});
    link(message.rank);
    awaited.push_back({message.rank, Cause::kSlow, ""});
  } else {
    for (const int rank : membership.ranks) {
      if (rank == control_.rank()) continue;
      const auto end = silenced(health, rank);
      if (end && is_death(*end) && membership.reported_dead.insert(rank).second)
        return lost(message, {*end});
      if (now > message.since + kBeforeLinkingAll) link(rank);
      end ? gone.push_back(*end) : awaited.push_back({rank, Cause::kSlow, ""});
    }
    if (awaited.empty() && !gone.empty()) return lost(message, gone);
  }
  if (auto failure = summons(health, kNoCall, "")) {
    failure->during = message.text();
    return std::make_shared<Failure>(std::move(*failure));
  }
  if (now < message.deadline) return nullptr;
  return std::make_shared<Failure>(Failure{Failure::Kind::kDeadline, kNoCall,
                                           control_.blame_shortages(awaited), message.text(),
                                           message.timeout});
}

// Needs the control plane's lock.
SharedFailure Messages::lost(const Message& message, std::vector<Blame> blames) {
  for (const Blame& blame : blames) message.membership->health->missed.insert(blame.rank);
  return std::make_shared<Failure>(
      Failure{Failure::Kind::kLost, kNoCall, std::move(blames), message.text()});
}

}  // namespace coterie
