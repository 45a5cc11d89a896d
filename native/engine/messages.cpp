#include "engine/messages.hpp"

#include <algorithm>
#include <bit>

namespace coterie {
namespace {

constexpr std::size_t kEnvelopeOverhead = 256;
constexpr int kPeer[] = {0};  // a peer's channel has one member

std::size_t share(std::size_t total, std::size_t ways, std::size_t least, std::size_t most) {
  return std::clamp(std::bit_floor(total / ways), least, most);
}

std::size_t cost(std::size_t form_size, std::size_t size) {
  return kEnvelopeOverhead + form_size + size;
}

}  // namespace

Messages::Messages(ControlPlane& control)
    : Engine(Doorbell::bit_of(kMessageChannel)), control_(control) {
  const std::size_t ring = share(8 << 20, control.size(), 256 << 10, 1 << 20);
  chunk_ = std::min<std::size_t>(ring / 4, 128 << 10);
  credit_ = share(8 << 20, control.size(), 256 << 10, 4 << 20);
  const std::shared_ptr<GroupHealth> health = control.health(kMessageChannel);
  for (int rank = 0; rank < control.size(); ++rank) {
    peers_.emplace_back(control, health, rank, Channel::Capacity{kDepth, ring});
  }
}

// A thread that polls takes the lock again at once, and could keep out one that holds the GIL.
std::unique_lock<std::mutex> Messages::enter() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) ++knocking_, lock.lock(), --knocking_;
  return lock;
}

void Messages::submit(std::shared_ptr<Membership> membership, std::shared_ptr<Task> task) {
  const Recipe& recipe = task->recipe();
  const Nanos now = os::now();
  task->start_clock(now);
  const int rank = recipe.member < 0 ? -1 : membership->ranks[recipe.member];
  const bool sends = recipe.action == Recipe::Action::kSend;
  Entries fresh{{std::move(membership), std::move(task), rank, now}};
  Entry& entry = fresh.front();
  // The caller has just looked for signals, so what can leave at once needs no commit.
  const bool needs_commit = std::exchange(entry.task->needs_commit, false);
  Task& submitted = *entry.task;

  const auto lock = enter();
  ++entries_;
  next_look_ = std::min({next_look_, entry.task->deadline, now + kMillisecond});
  {
    std::unique_lock control_lock(control_.mutex);
    SharedFailure failure = entry.membership->health->ending;
    if (!failure && sends) {
      if (auto end = absence(control_, *entry.membership->health, rank))
        failure = lost(entry, {*end});
    }
    control_lock.unlock();
    if (failure) return finish(fresh, fresh.begin(), failure);
  }
  try {
    if (!sends) {
      ++listeners(rank);
      listening_.splice(listening_.end(), fresh);
      search(std::prev(listening_.end()));
    } else if (rank == control_.rank()) {
      send_to_self(fresh, needs_commit);
    } else {
      Peer& peer = peers_[rank];
      peer.expects_delivery = true;
      peer.unsent.splice(peer.unsent.end(), fresh);
      send_some(rank);
    }
  } catch (const std::exception& error) {
    if (!fresh.empty()) peers_[rank].unsent.splice(peers_[rank].unsent.end(), fresh);
    fail_all(error.what());
  }
  if (needs_commit) submitted.needs_commit = true;
  update_idle();
  if (drivers > 0 && !is_idle()) control_.doorbell().ring(bell);  // they may have more to watch now
}

void Messages::send_to_self(Entries& fresh, bool needs_commit) {
  Entry& entry = fresh.front();
  const Part& part = entry.task->parts[0];
  Envelope envelope{entry.membership->health->id, entry.peer,   part.recipe->tag,
                    part.recipe->forms,           part.in_size, ++arrivals_};
  if (!needs_commit || part.in_size <= kLargestWhole) {
    arrive(std::move(envelope), part.in);
    return finish(fresh, fresh.begin());
  }
  // A signal can come during the copying. So the data counts as on its way until the commit.
  Peer& self = peers_[entry.peer];
  envelope.transfer = entry.transfer = ++self.transfers;
  envelope.data = os::allocate(envelope.size);
  envelope.moved = envelope.size;
  std::byte* const data = envelope.data.get();
  copy_bytes(data, part.in, envelope.size);
  arrive(std::move(envelope), data);
  entry.task->awaits_commit = true;
  self.uncommitted.splice(self.uncommitted.end(), fresh);
}

// Sets aside the first of `list` if it needs a commit. Later sends may pass it, since they were
// made before it returned.
bool Messages::holds_back(Peer& peer, Entries& list) {
  Task& task = *list.front().task;
  if (!task.needs_commit) return false;
  peer.uncommitted.splice(peer.uncommitted.end(), list, list.begin());
  task.awaits_commit = true;
  count_move();
  if (control_.doorbell().has_sleeper(bell)) control_.doorbell().ring(bell);
  return true;
}

void Messages::commit(const Membership& membership, Task& task) {
  const auto lock = enter();
  task.awaits_commit = false;
  if (task.is_done()) return;
  const int rank = membership.ranks[task.recipe().member];
  Peer& peer = peers_[rank];
  const auto entry =
      std::ranges::find(peer.uncommitted, &task, [](auto& each) { return each.task.get(); });
  if (rank == control_.rank()) {
    const auto receive = std::ranges::find(peer.receiving, entry->transfer, &Entry::transfer);
    if (receive != peer.receiving.end()) finish(peer.receiving, receive);
    if (Envelope* const envelope = find_envelope(rank, entry->transfer)) envelope->filled = true;
    finish(peer.uncommitted, entry);
    return update_idle();
  }
  Entries& list = entry->announced ? peer.sending : peer.unsent;
  list.splice(list.begin(), peer.uncommitted, entry);
  task.needs_commit = false;
  try {
    while (!list.empty() && list.front().task.get() == &task && send_some(rank)) count_move();
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
  task.needs_commit = true;
  update_idle();
}

Progress Messages::advance() {
  if (knocking_ > 0) os::yield();
  std::lock_guard lock(mutex_);
  try {
    return advance_locked();
  } catch (const std::exception& error) {
    fail_all(error.what());
    return Progress::kStalled;
  }
}

Progress Messages::advance_locked() {
  bool moved = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == control_.rank()) continue;
    Peer& peer = peers_[rank];
    const std::uint64_t activity = peer.channel.activity();
    std::atomic<bool>& asked = control_.peer(rank).wants_drain;
    if (asked.load(std::memory_order_relaxed)) peer.draining = asked.exchange(false);
    if (listens_to(peer)) {
      const bool received = receive_one(rank);
      peer.draining &= received || peer.channel.activity() != activity;
      moved |= received;
    }
    moved |= send_some(rank);
    moved |= peer.channel.activity() != activity;
  }
  if (!moved) return Progress::kStalled;
  count_move();
  update_idle();
  return Progress::kMoved;
}

// A message that nobody asks for stays in its channel, from where it can be copied just once.
bool Messages::listens_to(const Peer& peer) const {
  return listening_to_all_ || peer.listeners || peer.draining || !peer.unaccepted.empty() ||
         !peer.receiving.empty() || peer.filling;
}

void Messages::update_idle() {
  const auto is_busy = [](const Peer& peer) {
    return peer.stuck || peer.filling || !peer.notes.empty();
  };
  idle_.store(entries_ == 0 && std::ranges::none_of(peers_, is_busy), std::memory_order_release);
}

void Messages::arm() {
  std::lock_guard lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.stuck || listens_to(peer)) peer.channel.arm(listens_to(peer) ? 0 : -1, peer.stuck);
    if (peer.stuck && !std::exchange(peer.nudged, true)) {
      std::lock_guard control_lock(control_.mutex);
      control_.request_drain(rank);
    }
  }
}

bool Messages::send_some(int rank) {
  Peer& peer = peers_[rank];
  const auto has_more = [&] {
    return !peer.notes.empty() || !peer.unsent.empty() || !peer.sending.empty();
  };
  if (!has_more() && !peer.stuck) return false;
  peer.channel.open();
  const std::uint64_t activity = peer.channel.activity();
  peer.channel.flush();
  const bool sent = has_more() && send_next(peer);
  if (sent) ++control_.peer(rank).messages_sent;
  if (sent || peer.channel.activity() != activity) peer.nudged = false;
  peer.stuck = (!sent && has_more()) || peer.channel.has_backlog();
  return sent;
}

bool Messages::send_next(Peer& peer) {
  if (!peer.notes.empty()) {
    const Channel::Room room = peer.channel.reserve(kPeer, 0);
    if (!room.data) return false;
    peer.channel.post(kPeer, peer.notes.front(), room.data);
    peer.notes.pop_front();
    return true;
  }
  if (!peer.unsent.empty()) return send_label(peer);

  Entry& entry = peer.sending.front();
  const Part& part = entry.task->parts[0];
  const std::uint32_t size = std::min(chunk_, part.in_size - entry.moved);
  const Channel::Room room = peer.channel.reserve(kPeer, size);
  if (!room.data) return false;
  if (entry.moved + size == part.in_size && holds_back(peer, peer.sending)) return false;
  const std::byte* data = part.in + entry.moved;
  if (room.needed) peer.channel.fill(room, std::exchange(data, room.data), size);
  peer.channel.post(
      kPeer, {.form = kData, .signature = entry.transfer, .total = entry.price, .size = size},
      data);
  if ((entry.moved += size) == part.in_size) finish(peer.sending, peer.sending.begin());
  return true;
}

bool Messages::send_label(Peer& peer) {
  Entry& entry = peer.unsent.front();
  const Part& part = entry.task->parts[0];
  const std::string& form = part.recipe->forms;
  const std::size_t price = cost(form.size(), part.in_size);
  if (part.in_size <= kLargestWhole && peer.spent + price > credit_) {
    // Credit that has come back is still in the channel if nothing here was listening.
    for (std::size_t most = kDepth; most > 0 && receive_one(entry.peer); --most) {
    }
  }
  const bool whole = part.in_size <= kLargestWhole && peer.spent + price <= credit_;
  entry.transfer = ++peer.transfers;
  const os::Bytes rest =
      whole ? os::Bytes(part.in, part.in_size) : std::as_bytes(std::span(&entry.transfer, 1));
  const std::uint32_t size = sizeof(Label) + form.size() + rest.size();
  const Channel::Room room = peer.channel.reserve(kPeer, size);
  if (!room.data || (whole && holds_back(peer, peer.unsent))) return false;

  const Label label{part.recipe->tag, form.size()};
  std::memcpy(room.data, &label, sizeof label);
  std::memcpy(room.data + sizeof label, form.data(), form.size());
  copy_bytes(room.data + sizeof label + form.size(), rest.data(), rest.size());
  peer.channel.post(
      kPeer, {0, whole ? kWhole : kEnvelope, entry.membership->health->id, part.in_size, size},
      room.data);
  if (whole) {
    peer.spent += price;
    finish(peer.unsent, peer.unsent.begin());
    return true;
  }
  entry.announced = true;
  peer.unaccepted.splice(peer.unaccepted.end(), peer.unsent, peer.unsent.begin());
  if (part.in_size <= kLargestWhole) {
    // The credit may be held by messages that the peer would drop if it read its channel.
    if (!std::exchange(peer.starved, true)) peer.reminder = {};
    next_look_ = std::min(next_look_, os::now() + kMillisecond);
  }
  return true;
}

// The small messages that went as envelopes for lack of credit needn't wait for a receive any more.
void Messages::on_credit(Peer& peer, std::size_t credit) {
  peer.spent -= credit;
  for (auto next = peer.unaccepted.begin(); peer.starved && next != peer.unaccepted.end();) {
    const auto entry = next++;
    const Part& part = entry->task->parts[0];
    if (part.in_size > kLargestWhole) continue;
    const std::size_t price = cost(part.recipe->forms.size(), part.in_size);
    if (peer.spent + price > credit_) return;
    peer.spent += entry->price = price;
    peer.sending.splice(peer.sending.end(), peer.unaccepted, entry);
  }
  peer.starved = false;
}

Messages::Envelope* Messages::find_envelope(int rank, std::uint64_t transfer) {
  const auto envelope = std::ranges::find_if(envelopes_, [&](const Envelope& each) {
    return each.from == rank && each.transfer == transfer;
  });
  return envelope == envelopes_.end() ? nullptr : &*envelope;
}

bool Messages::receive_one(int rank) {
  Peer& peer = peers_[rank];
  const Header* const next = peer.channel.header(0);
  if (!next) return false;
  const Header header = *next;
  const auto find = [&](Entries& list) {
    return std::ranges::find(list, header.signature, &Entry::transfer);
  };

  // Data that is for neither a receive nor an envelope, as after a close, is read and dropped.
  const auto target = header.form == kData ? find(peer.receiving) : peer.receiving.end();
  Envelope* envelope = nullptr;
  std::byte* into = nullptr;
  std::size_t* moved = nullptr;
  const auto aim = [&](std::byte* start, std::size_t size, std::size_t& count) {
    if (header.size > size - count) throw BadFrame();
    into = start + count, moved = &count;
  };
  if (target != peer.receiving.end()) {
    Part& part = target->task->parts[0];
    aim(part.own ? part.own.get() : part.out, part.size, target->moved);
  } else if (header.form == kData && (peer.filling || header.total)) {
    envelope = find_envelope(rank, header.signature);
    if (envelope && !envelope->data && envelope->size == header.size) {
      envelope->data = os::allocate(envelope->size);
    }
    if (envelope && envelope->data) aim(envelope->data.get(), envelope->size, envelope->moved);
  }
  const std::byte* const payload = peer.channel.payload(0, into);
  if (!payload) return false;

  if (header.form == kWhole || header.form == kEnvelope) {
    read_label(rank, header, payload);
  } else if (moved) {
    if (payload != into) copy_bytes(into, payload, header.size);
    *moved += header.size;
    if (target != peer.receiving.end() && *moved == target->task->parts[0].size) {
      finish(peer.receiving, target);
    }
  } else if (header.form == kAccept) {
    const auto entry = find(peer.unaccepted);
    if (entry != peer.unaccepted.end()) {
      peer.sending.splice(peer.sending.end(), peer.unaccepted, entry);
    }
  } else if (header.form == kRetract) {
    on_retract(rank, header.signature);
  } else if (header.form == kCredit) {
    on_credit(peer, header.total);
  }
  if (envelope) {
    envelope->price = header.total;
    envelope->filled = envelope->data && envelope->moved == envelope->size;
  } else if (header.form == kData || header.form == kRetract) {
    repay(rank, header.total);
  }
  peer.channel.release(0);
  return true;
}

void Messages::read_label(int rank, const Header& header, const std::byte* payload) {
  Label label;
  if (header.size < sizeof label) throw BadFrame();
  std::memcpy(&label, payload, sizeof label);
  const std::size_t carried = header.form == kWhole ? header.total : sizeof(std::uint64_t);
  if (label.form_size > kLongestForm || carried > kLargestWhole ||
      header.size != sizeof label + label.form_size + carried) {
    throw BadFrame();
  }
  const std::byte* const form = payload + sizeof label;
  Envelope envelope{
      header.signature, rank,
      label.tag,        std::string(reinterpret_cast<const char*>(form), label.form_size),
      header.total,     ++arrivals_};
  if (header.form == kWhole) envelope.price = cost(label.form_size, envelope.size);
  const std::byte* const rest = form + label.form_size;
  if (header.form == kEnvelope) std::memcpy(&envelope.transfer.emplace(), rest, carried);
  arrive(std::move(envelope), rest);
}

// The send timed out or was interrupted, so a receive that had matched it listens again.
void Messages::on_retract(int rank, std::uint64_t transfer) {
  std::erase_if(envelopes_,
                [&](auto& each) { return each.from == rank && each.transfer == transfer; });
  Entries& receiving = peers_[rank].receiving;
  const auto entry = std::ranges::find(receiving, transfer, &Entry::transfer);
  if (entry == receiving.end()) return;
  entry->task->parts[0].own.reset();
  entry->moved = 0;
  if (entry->task->recipe().member < 0) entry->peer = -1;
  ++listeners(entry->peer);
  listening_.splice(listening_.begin(), receiving, entry);
  search(entry);
}

bool Messages::wants(const Entry& entry, const Envelope& envelope) {
  const Recipe& recipe = entry.task->recipe();
  return entry.membership->health->id == envelope.group &&
         (entry.peer < 0 || entry.peer == envelope.from) &&
         (recipe.any_tag || recipe.tag == envelope.tag);
}

void Messages::arrive(Envelope envelope, const std::byte* data) {
  for (auto next = listening_.begin(); next != listening_.end();) {
    const auto entry = next++;
    if (wants(*entry, envelope) && match(entry, envelope, data)) return;
  }
  std::unique_lock lock(control_.mutex);
  if (control_.has_closed(envelope.group)) return repay(envelope.from, envelope.price);
  lock.unlock();
  if (!envelope.transfer) {
    envelope.data = os::allocate(envelope.size);
    copy_bytes(envelope.data.get(), data, envelope.size);
  }
  // One that a receive has given back returns to its place.
  auto place = envelopes_.end();
  if (!envelopes_.empty() && envelopes_.back().arrival > envelope.arrival) {
    place = std::ranges::find_if(envelopes_,
                                 [&](auto& each) { return each.arrival > envelope.arrival; });
  }
  envelopes_.insert(place, std::move(envelope));
}

void Messages::search(Entries::iterator entry) {
  const auto envelope =
      std::ranges::find_if(envelopes_, [&](auto& each) { return wants(*entry, each); });
  if (envelope != envelopes_.end() && match(entry, *envelope, envelope->data.get()))
    envelopes_.erase(envelope);
}

// Takes a listening entry off its list. Returns whether that uses the envelope up.
bool Messages::match(Entries::iterator entry, Envelope& envelope, const std::byte* data) {
  Task& task = *entry->task;
  Part& part = task.parts[0];
  const bool probes = task.recipe().action == Recipe::Action::kProbe;
  task.unfit = !probes && !task.recipe().expects(envelope.form);
  task.member = entry->membership->member_of.at(envelope.from);
  task.tag = envelope.tag;
  task.arrival = envelope.arrival;
  part.forms = envelope.form;
  if (probes || task.unfit) return finish(listening_, entry), false;

  const bool accepted = envelope.transfer && envelope.data;
  part.size = envelope.size;
  if (!part.out || part.out_size != envelope.size) {
    part.own = envelope.data ? std::move(envelope.data) : os::allocate(envelope.size);
  }
  std::byte* const into = part.own ? part.own.get() : part.out;
  if (envelope.transfer && !envelope.filled) {
    Peer& peer = peers_[envelope.from];
    --listeners(entry->peer);
    entry->peer = envelope.from;
    entry->transfer = *envelope.transfer;
    peer.receiving.splice(peer.receiving.end(), listening_, entry);
    entry->moved = envelope.moved;
    if (!accepted) {
      peer.notes.push_back({.form = kAccept, .signature = *envelope.transfer});
    } else if (into != data) {
      copy_bytes(into, data, std::min(envelope.moved + chunk_, envelope.size));  // as in salvage
    }
    return true;
  }
  if (into != data) copy_bytes(into, data, envelope.size);
  repay(envelope.from, envelope.price);
  finish(listening_, entry);
  return true;
}

void Messages::repay(int rank, std::size_t price) {
  Peer& peer = peers_[rank];
  if ((peer.owed += price) < credit_ / 4) return;
  peer.notes.push_back({.form = kCredit, .total = std::exchange(peer.owed, 0)});
}

void Messages::finish(Entries& list, Entries::iterator entry, SharedFailure failure) {
  if (&list == &listening_) --listeners(entry->peer);
  Task& task = *entry->task;
  if (!failure && !task.cancelled) {
    const Recipe& recipe = task.recipe();
    if (recipe.action == Recipe::Action::kSend) {
      entry->membership->messages[recipe.member].sent += task.parts[0].in_size;
    } else {
      entry->membership->messages[task.member].received += task.parts[0].size;
    }
  }
  task.finish(std::move(failure));
  list.erase(entry);
  --entries_;
  Completions::add();
  if (drivers > 0 && control_.doorbell().has_sleeper(bell)) control_.doorbell().ring(bell);
}

}  // namespace coterie
