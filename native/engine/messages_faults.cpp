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

// `visit` may drop the entry that it is given. That can move on a listening one, so they go first.
template <class Visit>
void Messages::for_each_entry(Visit visit) {
  const auto visit_list = [&](Entries& list) {
    for (auto next = list.begin(); next != list.end();) visit(list, next++);
  };
  visit_list(listening_);
  for (Peer& peer : peers_) {
    for (Entries* list :
         {&peer.receiving, &peer.unsent, &peer.unaccepted, &peer.sending, &peer.uncommitted}) {
      visit_list(*list);
    }
  }
}

void Messages::drop(Entries& list, Entries::iterator entry, SharedFailure failure) {
  if (entry->peer >= 0) {
    Peer& peer = peers_[entry->peer];
    if (entry->announced) {
      peer.notes.push_back({.form = kRetract, .signature = entry->transfer, .total = entry->price});
    } else if (&list == &peer.uncommitted && entry->peer == control_.rank()) {
      on_retract(entry->peer, entry->transfer);
    }
    const bool gives_up = failure->kind == Failure::Kind::kDeadline ||
                          failure->blames.front().cause == Cause::kGaveUp;
    if (&list == &peer.receiving && gives_up) return salvage(entry, std::move(failure));
  }
  finish(list, entry, std::move(failure));
}

// The sender has been told to go ahead, and will take its message for delivered. So the message
// goes back among the envelopes, and the rest of it arrives there.
void Messages::salvage(Entries::iterator entry, SharedFailure failure) {
  Peer& peer = peers_[entry->peer];
  Part& part = entry->task->parts[0];
  Envelope envelope{
      entry->membership->health->id, entry->peer,     entry->task->tag,    part.forms,  part.size,
      entry->task->arrival,          entry->transfer, std::move(part.own), entry->moved};
  try {
    if (!envelope.data) {
      envelope.data = os::allocate(envelope.size);
      // A stream may have put some of the next chunk in place already.
      copy_bytes(envelope.data.get(), part.out, std::min(envelope.moved + chunk_, envelope.size));
    }
  } catch (const std::bad_alloc&) {
    failure = std::make_shared<Failure>(
        gave_up(control_.rank(), *entry->task, "it ran out of memory, and its message is lost"));
  }
  finish(peer.receiving, entry, std::move(failure));
  if (!envelope.data) return;
  peer.filling = true;
  const std::byte* const data = envelope.data.get();
  arrive(std::move(envelope), data);
}

bool Messages::cancel(Task& task) {
  const auto lock = enter();
  const auto entry =
      std::ranges::find(listening_, &task, [](auto& each) { return each.task.get(); });
  if (entry == listening_.end()) return false;
  task.cancelled = true;
  finish(listening_, entry);
  update_idle();
  return true;
}

void Messages::abandon(Task& task, const std::string& why) {
  const auto lock = enter();
  for_each_entry([&](Entries& list, Entries::iterator entry) {
    if (entry->task.get() != &task) return;
    drop(list, entry, std::make_shared<Failure>(gave_up(control_.rank(), task, why)));
  });
  update_idle();
}

void Messages::put_back(Membership& membership, const Task& task, const std::byte* data) {
  const auto lock = enter();
  if (task.failure) {
    if (task.failure->kind != Failure::Kind::kLost || task.recipe().member >= 0) return;
    for (const Blame& blame : task.failure->blames) membership.mourned.erase(blame.rank);
  } else if (task.recipe().action == Recipe::Action::kReceive && !task.unfit) {
    const Part& part = task.parts[0];
    arrive({membership.health->id, membership.ranks[task.member], task.tag, part.forms, part.size,
            task.arrival},
           data);
    membership.messages[task.member].received += -part.size;
    update_idle();
  }
}

std::vector<std::pair<int, std::int64_t>> Messages::waiting(const Membership& membership,
                                                            std::size_t most) {
  const auto lock = enter();
  std::vector<std::pair<int, std::int64_t>> found;
  for (auto envelope = envelopes_.begin(); envelope != envelopes_.end() && found.size() < most;
       ++envelope) {
    if (envelope->group != membership.health->id) continue;
    const std::pair each(membership.member_of.at(envelope->from), envelope->tag);
    if (std::ranges::find(found, each) == found.end()) found.push_back(each);
  }
  return found;
}

void Messages::fail_all(const std::string& why) {
  for_each_entry([&](Entries& list, Entries::iterator entry) {
    drop(list, entry, std::make_shared<Failure>(gave_up(control_.rank(), *entry->task, why)));
  });
  for (Peer& peer : peers_) peer.draining = false;
  update_idle();
}

bool Messages::is_sending(const Membership& membership) {
  const auto lock = enter();
  bool found = false;
  for_each_entry([&](Entries&, Entries::iterator entry) {
    found |= entry->membership.get() == &membership &&
             entry->task->recipe().action == Recipe::Action::kSend;
  });
  return found;
}

// Needs the control plane's lock.
void Messages::remind(int rank, Nanos now) {
  Reminder& reminder = peers_[rank].reminder;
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
    if (!peers_[rank].expects_delivery || peers_[rank].channel.delivered()) continue;
    if (const std::optional<Blame>& end = control_.peer(rank).end; !end) {
      remind(rank, now);
      blames.push_back({rank, Cause::kSlow, ""});
    } else if (end->cause == Cause::kUnreachable) {
      blames.push_back(*end);
    }
  }
  return blames;
}

void Messages::forget(const Membership& membership) {
  const auto lock = enter();
  for_each_entry([&](Entries& list, Entries::iterator entry) {
    // A closed health record's ending no longer changes.
    if (entry->membership.get() == &membership) drop(list, entry, membership.health->ending);
  });
  envelopes_.remove_if([&](const Envelope& envelope) {
    return envelope.group == membership.health->id && (repay(envelope.from, envelope.price), true);
  });
  // Its messages that are still in a channel hold credit too.
  for (Peer& peer : peers_) peer.draining = true;
  std::lock_guard control_lock(control_.mutex);
  for (const int rank : membership.health->missed) {
    // The program knows that it is lost, or has gone on without it.
    if (!membership.health->departures.contains(rank)) peers_[rank].expects_delivery = false;
  }
  update_idle();
}

void Messages::shut() {
  const auto lock = enter();
  peers_.clear();
  envelopes_.clear();
  update_idle();
}

Nanos Messages::supervise(Nanos now) {
  std::lock_guard lock(mutex_);
  const std::uint64_t news = control_.news();
  if (std::exchange(news_, news) == news && now < next_look_) return next_look_;
  next_look_ = now + kBetweenLooks;

  try {
    collect_last_words(now);
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
  for_each_entry([&](Entries& list, Entries::iterator entry) {
    std::unique_lock control_lock(control_.mutex);
    SharedFailure failure = verdict(*entry, now);
    control_lock.unlock();
    if (failure) return drop(list, entry, std::move(failure));
    next_look_ = std::min(next_look_, entry->task->deadline);
  });
  std::unique_lock control_lock(control_.mutex);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    peer.nudged = false;
    if ((peer.starved &= !peer.unaccepted.empty())) {
      remind(rank, now);
      next_look_ = std::min(next_look_, peer.reminder.due);
    }
    if (control_.peer(rank).end) peer.notes.clear(), peer.stuck = false;
    peer.filling = peer.filling && !peer.silent && std::ranges::any_of(envelopes_, [&](auto& each) {
                     return each.from == rank && each.is_filling();
                   });
  }
  control_lock.unlock();
  update_idle();
  return next_look_;
}

// Reads what waits in the channels, so that no receive fails while its message is there.
void Messages::collect_last_words(Nanos now) {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (rank == control_.rank() || !listens_to(peer)) continue;
    std::unique_lock control_lock(control_.mutex);
    const bool ended = control_.peer(rank).end.has_value();
    const Nanos ago = now - control_.peer(rank).ended_at;
    control_lock.unlock();
    std::size_t most = 2 * kDepth;  // a living rank could send for ever
    for (; most > 0 && listens_to(peer) && receive_one(rank); --most) count_move();
    const bool emptied = most > 0 && listens_to(peer);
    peer.silent |= ended && emptied && peer.channel.is_quiet(0, ago);
    if (ended && !peer.silent) next_look_ = now + 10 * kMillisecond;
  }
}

// How a rank left, once all that it sent before has been read. Needs the control plane's lock.
std::optional<Blame> Messages::silenced(const GroupHealth& health, int rank) {
  std::optional<Blame> end = absence(control_, health, rank);
  if (!end) return {};
  const auto left = health.departures.find(rank);
  const bool read = left != health.departures.end()
                        ? peers_[rank].channel.received(0) >= left->second.messages
                        : end->cause == Cause::kUnreachable;
  if (read || peers_[rank].silent) return end;
  next_look_ = std::min(next_look_, os::now() + 10 * kMillisecond);
  return {};
}

// Needs the control plane's lock.
SharedFailure Messages::verdict(const Entry& entry, Nanos now) {
  Membership& membership = *entry.membership;
  GroupHealth& health = *membership.health;
  const Task& task = *entry.task;
  if (health.ending) return health.ending;

  // Once asked, a rank has a link on which it will say when it leaves.
  const auto link = [&](int rank) {
    if (!health.reports.contains(rank)) control_.ask(health, rank, now);
  };
  std::vector<Blame> gone, awaited;
  if (entry.peer >= 0) {
    const bool sends = task.recipe().action == Recipe::Action::kSend;
    const auto end = sends ? absence(control_, health, entry.peer) : silenced(health, entry.peer);
    if (end && task.recipe().member < 0) membership.mourned.insert(entry.peer);
    if (end) return lost(entry, {*end});
    link(entry.peer);
    awaited.push_back({entry.peer, Cause::kSlow, ""});
  } else {
    for (const int rank : membership.ranks) {
      if (rank == control_.rank()) continue;
      const auto end = silenced(health, rank);
      if (end && is_death(*end) && membership.mourned.insert(rank).second)
        return lost(entry, {*end});
      if (now > entry.since + kBeforeLinkingAll) link(rank);
      end ? gone.push_back(*end) : awaited.push_back({rank, Cause::kSlow, ""});
    }
    if (awaited.empty() && !gone.empty()) return lost(entry, gone);
  }
  if (auto failure = summons(health, kNoCall, task.recipe().text)) {
    return std::make_shared<Failure>(std::move(*failure));
  }
  if (now < task.deadline) return nullptr;
  return std::make_shared<Failure>(Failure{Failure::Kind::kDeadline, kNoCall,
                                           control_.blame_shortages(awaited), task.recipe().text,
                                           task.timeout});
}

// Needs the control plane's lock.
SharedFailure Messages::lost(const Entry& entry, std::vector<Blame> blames) {
  for (const Blame& blame : blames) entry.membership->health->missed.insert(blame.rank);
  return std::make_shared<Failure>(
      Failure{Failure::Kind::kLost, kNoCall, std::move(blames), entry.task->recipe().text});
}

}  // namespace coterie
