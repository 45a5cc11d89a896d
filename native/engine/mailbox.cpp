#include "engine/mailbox.hpp"

#include <algorithm>
#include <bit>

namespace coterie {
namespace {

constexpr std::size_t kLetterOverhead = 256;
constexpr int kPeer[] = {0};  // a peer's lane has one member

std::size_t share(std::size_t total, std::size_t ways, std::size_t least, std::size_t most) {
  return std::clamp(std::bit_floor(total / ways), least, most);
}

std::size_t cost(std::size_t form_size, std::size_t size) {
  return kLetterOverhead + form_size + size;
}

}  // namespace

Mailbox::Mailbox(Node& node) : Engine(Doorbell::bit_of(kMailLane)), node_(node) {
  const std::size_t ring = share(8 << 20, node.size(), 256 << 10, 1 << 20);
  chunk_ = std::min<std::size_t>(ring / 4, 128 << 10);
  credit_ = share(8 << 20, node.size(), 256 << 10, 4 << 20);
  const std::shared_ptr<Ledger> ledger = node.ledger(kMailLane);
  for (int rank = 0; rank < node.size(); ++rank) {
    peers_.emplace_back(node, ledger, rank, Lane::Capacity{kDepth, ring});
  }
}

// A thread that polls takes the lock again at once, and could keep out one that holds the GIL.
std::unique_lock<std::mutex> Mailbox::enter() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) ++knocking_, lock.lock(), --knocking_;
  return lock;
}

void Mailbox::submit(std::shared_ptr<Roster> roster, std::shared_ptr<Task> task) {
  const Recipe& recipe = task->recipe();
  const Nanos now = os::now();
  task->start_clock(now);
  const int rank = recipe.member < 0 ? -1 : roster->ranks[recipe.member];
  const bool sends = recipe.action == Recipe::Action::kSend;
  Entries fresh{{std::move(roster), std::move(task), rank, now}};
  Entry& entry = fresh.front();
  // The caller has just looked for signals, so what can leave at once needs no commit.
  const bool needs_commit = std::exchange(entry.task->needs_commit, false);
  Task& submitted = *entry.task;

  const auto lock = enter();
  ++entries_;
  next_look_ = std::min({next_look_, entry.task->deadline, now + kMillisecond});
  {
    std::unique_lock node_lock(node_.mutex);
    SharedFailure failure = entry.roster->ledger->ending;
    if (!failure && sends) {
      if (auto end = absence(node_, *entry.roster->ledger, rank)) failure = lost(entry, {*end});
    }
    node_lock.unlock();
    if (failure) return finish(fresh, fresh.begin(), failure);
  }
  try {
    if (!sends) {
      ++listeners(rank);
      listening_.splice(listening_.end(), fresh);
      search(std::prev(listening_.end()));
    } else if (rank == node_.rank()) {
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
  if (drivers > 0 && !is_idle()) node_.doorbell().ring(bell);  // they may have more to watch now
}

void Mailbox::send_to_self(Entries& fresh, bool needs_commit) {
  Entry& entry = fresh.front();
  const Part& part = entry.task->parts[0];
  Letter letter{entry.roster->ledger->id, entry.peer,   part.recipe->tag,
                part.recipe->forms,       part.in_size, ++arrivals_};
  if (!needs_commit || part.in_size <= kLargestWhole) {
    arrive(std::move(letter), part.in);
    return finish(fresh, fresh.begin());
  }
  // A signal can come during the copying. So the data counts as on its way until the commit.
  Peer& self = peers_[entry.peer];
  letter.transfer = entry.transfer = ++self.transfers;
  letter.data = os::allocate(letter.size);
  letter.moved = letter.size;
  std::byte* const data = letter.data.get();
  copy_bytes(data, part.in, letter.size);
  arrive(std::move(letter), data);
  entry.task->awaits_commit = true;
  self.uncommitted.splice(self.uncommitted.end(), fresh);
}

// Sets aside the first of `list` if it needs a commit. Later sends may pass it, since they were
// made before it returned.
bool Mailbox::holds_back(Peer& peer, Entries& list) {
  Task& task = *list.front().task;
  if (!task.needs_commit) return false;
  peer.uncommitted.splice(peer.uncommitted.end(), list, list.begin());
  task.awaits_commit = true;
  count_move();
  if (node_.doorbell().has_sleeper(bell)) node_.doorbell().ring(bell);
  return true;
}

void Mailbox::commit(const Roster& roster, Task& task) {
  const auto lock = enter();
  task.awaits_commit = false;
  if (task.is_done()) return;
  const int rank = roster.ranks[task.recipe().member];
  Peer& peer = peers_[rank];
  const auto entry =
      std::ranges::find(peer.uncommitted, &task, [](auto& each) { return each.task.get(); });
  if (rank == node_.rank()) {
    const auto receive = std::ranges::find(peer.receiving, entry->transfer, &Entry::transfer);
    if (receive != peer.receiving.end()) finish(peer.receiving, receive);
    if (Letter* const letter = find_envelope(rank, entry->transfer)) letter->filled = true;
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

Progress Mailbox::advance() {
  if (knocking_ > 0) os::yield();
  std::lock_guard lock(mutex_);
  try {
    return advance_locked();
  } catch (const std::exception& error) {
    fail_all(error.what());
    return Progress::kStalled;
  }
}

Progress Mailbox::advance_locked() {
  bool moved = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank == node_.rank()) continue;
    Peer& peer = peers_[rank];
    const std::uint64_t activity = peer.lane.activity();
    std::atomic<bool>& asked = node_.peer(rank).wants_drain;
    if (asked.load(std::memory_order_relaxed)) peer.draining = asked.exchange(false);
    if (listens_to(peer)) {
      const bool received = receive_one(rank);
      peer.draining &= received || peer.lane.activity() != activity;
      moved |= received;
    }
    moved |= send_some(rank);
    moved |= peer.lane.activity() != activity;
  }
  if (!moved) return Progress::kStalled;
  count_move();
  update_idle();
  return Progress::kMoved;
}

// A message that nobody asks for stays in its channel, from where it can be copied just once.
bool Mailbox::listens_to(const Peer& peer) const {
  return listening_to_all_ || peer.listeners || peer.draining || !peer.unaccepted.empty() ||
         !peer.receiving.empty() || peer.filling;
}

void Mailbox::update_idle() {
  const auto is_busy = [](const Peer& peer) {
    return peer.stuck || peer.filling || !peer.notes.empty();
  };
  idle_.store(entries_ == 0 && std::ranges::none_of(peers_, is_busy), std::memory_order_release);
}

void Mailbox::arm() {
  std::lock_guard lock(mutex_);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (peer.stuck || listens_to(peer)) peer.lane.arm(listens_to(peer) ? 0 : -1, peer.stuck);
    if (peer.stuck && !std::exchange(peer.nudged, true)) {
      std::lock_guard node_lock(node_.mutex);
      node_.request_drain(rank);
    }
  }
}

bool Mailbox::send_some(int rank) {
  Peer& peer = peers_[rank];
  const auto has_more = [&] {
    return !peer.notes.empty() || !peer.unsent.empty() || !peer.sending.empty();
  };
  if (!has_more() && !peer.stuck) return false;
  peer.lane.open();
  const std::uint64_t activity = peer.lane.activity();
  peer.lane.flush();
  const bool sent = has_more() && send_next(peer);
  if (sent) ++node_.peer(rank).messages_sent;
  if (sent || peer.lane.activity() != activity) peer.nudged = false;
  peer.stuck = (!sent && has_more()) || peer.lane.has_backlog();
  return sent;
}

bool Mailbox::send_next(Peer& peer) {
  if (!peer.notes.empty()) {
    const Lane::Room room = peer.lane.reserve(kPeer, 0);
    if (!room.data) return false;
    peer.lane.post(kPeer, peer.notes.front(), room.data);
    peer.notes.pop_front();
    return true;
  }
  if (!peer.unsent.empty()) return send_label(peer);

  Entry& entry = peer.sending.front();
  const Part& part = entry.task->parts[0];
  const std::uint32_t size = std::min(chunk_, part.in_size - entry.moved);
  const Lane::Room room = peer.lane.reserve(kPeer, size);
  if (!room.data) return false;
  if (entry.moved + size == part.in_size && holds_back(peer, peer.sending)) return false;
  const std::byte* data = part.in + entry.moved;
  if (room.needed) peer.lane.fill(room, std::exchange(data, room.data), size);
  peer.lane.post(kPeer,
                 {.form = kData, .signature = entry.transfer, .total = entry.price, .size = size},
                 data);
  if ((entry.moved += size) == part.in_size) finish(peer.sending, peer.sending.begin());
  return true;
}

bool Mailbox::send_label(Peer& peer) {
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
  const Lane::Room room = peer.lane.reserve(kPeer, size);
  if (!room.data || (whole && holds_back(peer, peer.unsent))) return false;

  const Label label{part.recipe->tag, form.size()};
  std::memcpy(room.data, &label, sizeof label);
  std::memcpy(room.data + sizeof label, form.data(), form.size());
  copy_bytes(room.data + sizeof label + form.size(), rest.data(), rest.size());
  peer.lane.post(kPeer,
                 {0, whole ? kWhole : kEnvelope, entry.roster->ledger->id, part.in_size, size},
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
void Mailbox::on_credit(Peer& peer, std::size_t credit) {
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

Mailbox::Letter* Mailbox::find_envelope(int rank, std::uint64_t transfer) {
  const auto letter = std::ranges::find_if(
      letters_, [&](const Letter& each) { return each.from == rank && each.transfer == transfer; });
  return letter == letters_.end() ? nullptr : &*letter;
}

bool Mailbox::receive_one(int rank) {
  Peer& peer = peers_[rank];
  const Header* const next = peer.lane.header(0);
  if (!next) return false;
  const Header header = *next;
  const auto find = [&](Entries& list) {
    return std::ranges::find(list, header.signature, &Entry::transfer);
  };

  // Data that is for neither a receive nor a letter, as after a close, is read and dropped.
  const auto target = header.form == kData ? find(peer.receiving) : peer.receiving.end();
  Letter* letter = nullptr;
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
    letter = find_envelope(rank, header.signature);
    if (letter && !letter->data && letter->size == header.size) {
      letter->data = os::allocate(letter->size);
    }
    if (letter && letter->data) aim(letter->data.get(), letter->size, letter->moved);
  }
  const std::byte* const payload = peer.lane.payload(0, into);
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
  if (letter) {
    letter->price = header.total;
    letter->filled = letter->data && letter->moved == letter->size;
  } else if (header.form == kData || header.form == kRetract) {
    repay(rank, header.total);
  }
  peer.lane.release(0);
  return true;
}

void Mailbox::read_label(int rank, const Header& header, const std::byte* payload) {
  Label label;
  if (header.size < sizeof label) throw BadFrame();
  std::memcpy(&label, payload, sizeof label);
  const std::size_t carried = header.form == kWhole ? header.total : sizeof(std::uint64_t);
  if (label.form_size > kLongestForm || carried > kLargestWhole ||
      header.size != sizeof label + label.form_size + carried) {
    throw BadFrame();
  }
  const std::byte* const form = payload + sizeof label;
  Letter letter{header.signature, rank,
                label.tag,        std::string(reinterpret_cast<const char*>(form), label.form_size),
                header.total,     ++arrivals_};
  if (header.form == kWhole) letter.price = cost(label.form_size, letter.size);
  const std::byte* const rest = form + label.form_size;
  if (header.form == kEnvelope) std::memcpy(&letter.transfer.emplace(), rest, carried);
  arrive(std::move(letter), rest);
}

// The send timed out or was interrupted, so a receive that had matched it listens again.
void Mailbox::on_retract(int rank, std::uint64_t transfer) {
  std::erase_if(letters_,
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

bool Mailbox::wants(const Entry& entry, const Letter& letter) {
  const Recipe& recipe = entry.task->recipe();
  return entry.roster->ledger->id == letter.group &&
         (entry.peer < 0 || entry.peer == letter.from) &&
         (recipe.any_tag || recipe.tag == letter.tag);
}

void Mailbox::arrive(Letter letter, const std::byte* data) {
  for (auto next = listening_.begin(); next != listening_.end();) {
    const auto entry = next++;
    if (wants(*entry, letter) && match(entry, letter, data)) return;
  }
  std::unique_lock lock(node_.mutex);
  if (node_.has_closed(letter.group)) return repay(letter.from, letter.price);
  lock.unlock();
  if (!letter.transfer) {
    letter.data = os::allocate(letter.size);
    copy_bytes(letter.data.get(), data, letter.size);
  }
  // One that a receive has given back returns to its place.
  auto place = letters_.end();
  if (!letters_.empty() && letters_.back().arrival > letter.arrival) {
    place =
        std::ranges::find_if(letters_, [&](auto& each) { return each.arrival > letter.arrival; });
  }
  letters_.insert(place, std::move(letter));
}

void Mailbox::search(Entries::iterator entry) {
  const auto letter =
      std::ranges::find_if(letters_, [&](auto& each) { return wants(*entry, each); });
  if (letter != letters_.end() && match(entry, *letter, letter->data.get())) letters_.erase(letter);
}

// Takes a listening entry off its list. Returns whether that uses the letter up.
bool Mailbox::match(Entries::iterator entry, Letter& letter, const std::byte* data) {
  Task& task = *entry->task;
  Part& part = task.parts[0];
  const bool probes = task.recipe().action == Recipe::Action::kProbe;
  task.unfit = !probes && !task.recipe().expects(letter.form);
  task.member = entry->roster->member_of.at(letter.from);
  task.tag = letter.tag;
  task.arrival = letter.arrival;
  part.forms = letter.form;
  if (probes || task.unfit) return finish(listening_, entry), false;

  const bool accepted = letter.transfer && letter.data;
  part.size = letter.size;
  if (!part.out || part.out_size != letter.size) {
    part.own = letter.data ? std::move(letter.data) : os::allocate(letter.size);
  }
  std::byte* const into = part.own ? part.own.get() : part.out;
  if (letter.transfer && !letter.filled) {
    Peer& peer = peers_[letter.from];
    --listeners(entry->peer);
    entry->peer = letter.from;
    entry->transfer = *letter.transfer;
    peer.receiving.splice(peer.receiving.end(), listening_, entry);
    entry->moved = letter.moved;
    if (!accepted) {
      peer.notes.push_back({.form = kAccept, .signature = *letter.transfer});
    } else if (into != data) {
      copy_bytes(into, data, std::min(letter.moved + chunk_, letter.size));  // as in salvage
    }
    return true;
  }
  if (into != data) copy_bytes(into, data, letter.size);
  repay(letter.from, letter.price);
  finish(listening_, entry);
  return true;
}

void Mailbox::repay(int rank, std::size_t price) {
  Peer& peer = peers_[rank];
  if ((peer.owed += price) < credit_ / 4) return;
  peer.notes.push_back({.form = kCredit, .total = std::exchange(peer.owed, 0)});
}

void Mailbox::finish(Entries& list, Entries::iterator entry, SharedFailure failure) {
  if (&list == &listening_) --listeners(entry->peer);
  Task& task = *entry->task;
  if (!failure && !task.cancelled) {
    const Recipe& recipe = task.recipe();
    if (recipe.action == Recipe::Action::kSend) {
      entry->roster->messages[recipe.member].sent += task.parts[0].in_size;
    } else {
      entry->roster->messages[task.member].received += task.parts[0].size;
    }
  }
  task.finish(std::move(failure));
  list.erase(entry);
  --entries_;
  Completions::add();
  if (drivers > 0 && node_.doorbell().has_sleeper(bell)) node_.doorbell().ring(bell);
}

}  // namespace coterie
