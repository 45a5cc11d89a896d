#include "rma/target.hpp"

#include "engine/wait.hpp"

namespace coterie::rma {

Target::Target(ControlPlane& control)
    : Endpoint(control, Doorbell::kTarget),
      channels_(control, PairChannels::kTarget),
      active_(control.size()) {
  for (int rank = 0; rank < control.size(); ++rank) {
    peers_.emplace_back(channels_, rank);
    has_remote_peer_ |= !control.peer(rank).local;
  }
}

void Target::catch_up() {
  // Enough for a receipt, a fetch and the parts of its value.
  for (int rounds = 6; rounds > 0 && advance() == Progress::kMoved;) --rounds;
}

Progress Target::advance() {
  const auto lock = acquire_last();
  bool moved = false, stuck = false;
  find_work();
  active_.for_each([&](int rank) {
    if (news_ != control_.news()) take_news();
    if (rank == control_.rank() || peers_[rank].ended) return;
    try {
      moved |= serve(rank);
      stuck |= peers_[rank].channel.is_stuck();
    } catch (const std::exception&) {
      stuck = true;  // out of memory or descriptors, perhaps only for now; origins have deadlines
    }
  });
  active_.retain([&](int rank) {
    const Peer& peer = peers_[rank];
    return rank != control_.rank() && !peer.ended &&
           (peer.may_have_sent || peer.channel.is_stuck() || !peer.sending.empty() ||
            !peer.retracting.empty());
  });
  finish_waits();
  busy_ = moved || stuck || !waits_.empty();
  if (!moved) return Progress::kStalled;
  count_move();
  return Progress::kMoved;
}

void Target::find_work() {
  if (peers_.empty()) return;  // the world has ended
  if (news_ != control_.news()) take_news();
  channels_.find_senders(
      [&](int rank) { peers_[rank].may_have_sent = true, active_.insert(rank); });
}

void Target::take_news() {
  news_ = control_.news();
  std::vector<int> ended;
  {
    std::lock_guard lock(control_.mutex);
    for (const ControlPlane::Quit& quit : control_.take_quits()) {
      const auto window = windows_.find(quit.window);
      if (window == windows_.end()) continue;
      if (quit.why.cause == Cause::kLeft) {
        window->second->dropped.insert(quit.why.rank);
      } else {
        window->second->quits.emplace(quit.why.rank, quit.why);
      }
      waits_changed_ = true;
    }
    if (!peers_.empty())
      ended.assign(control_.ended().begin() + ends_seen_, control_.ended().end());
    ends_seen_ += ended.size();
  }
  for (const int rank : ended) {
    drain(rank);
    Peer& peer = peers_[rank];
    peer.ended = true;
    while (!peer.fetches.empty()) end_fetch(rank, peer.fetches.begin()->first, false);
    std::lock_guard lock(control_.mutex);
    peer.channel.give_up();
  }
}

bool Target::serve(int rank) {
  Peer& peer = peers_[rank];
  const std::uint64_t activity = peer.channel.activity();
  peer.channel.flush();
  const bool received = receive(rank);
  return send_value(peer) || received || peer.channel.activity() != activity;
}

bool Target::receive(int rank) {
  Peer& peer = peers_[rank];
  peer.blocked = false;
  const Header* const next = peer.channel.header();
  peer.may_have_sent = next || (peer.may_have_sent && !peer.channel.is_quiet());
  if (!next) return false;
  const Header header = *next;
  if (const std::uint32_t kind = header.flags & ~kWantsReply; kind == kChain || kind == kStore) {
    if (!receive_requests(rank, header)) return false;
  } else {
    const auto* const name = reinterpret_cast<const char*>(peer.channel.payload());
    if (!name) return false;
    handle_fetch_message(rank, header, {name, header.size});
  }
  peer.channel.release();
  return true;
}

// Reads what a rank has sent. That is bounded, since one that left a group may send on in others.
void Target::drain(int rank) {
  if (rank == control_.rank() || peers_[rank].ended) return;
  RmaChannel& channel = peers_[rank].channel;
  active_.insert(rank);
  try {
    for (std::size_t most = 256 * RmaChannel::kDepth; most > 0; --most) {
      const std::uint64_t activity = channel.activity();
      if (!receive(rank) && channel.activity() == activity) break;
    }
  } catch (const std::exception&) {
  }
  busy_ = true;  // it may have asked for values
  count_move();
}

void Target::arm() {
  const auto lock = acquire_last();
  find_work();
  active_.for_each([&](int rank) {
    if (Peer& peer = peers_[rank]; !peer.ended) peer.channel.arm(!peer.blocked);
  });
}

void Target::submit(std::shared_ptr<TargetWait> wait) {
  wait->start_clock(os::now());
  const auto lock = acquire();
  if (const SharedFailure ending = ending_of(*wait->membership)) return finish(*wait, ending);
  finish_waits();  // older ones come first
  if (try_finish(*wait)) return;
  waits_.push_back(std::move(wait));
  busy_ = true;
  wake_drivers();
}

// Finishes a wait if what it waits for has come, or never can.
bool Target::try_finish(TargetWait& wait) {
  if (wait.publication) {
    return wait.publication->state != Publication::State::kLive && (finish(wait), true);
  }
  Window& window = *wait.window;
  if (window.ending) return finish(wait, window.ending), true;
  if (const auto notification = window.notifications.find({wait.rank, wait.summary.number});
      notification != window.notifications.end()) {
    if (--notification->second == 0) window.notifications.erase(notification);
    return finish(wait), true;
  }
  const auto quit = window.quits.find(wait.rank);
  if (quit == window.quits.end()) return false;
  return finish(wait, wait.failure_of(Failure::Kind::kLost, {quit->second})), true;
}

void Target::finish_waits() {
  if (!std::exchange(waits_changed_, false)) return;
  waits_.remove_if([&](const auto& wait) { return try_finish(*wait); });
}

std::vector<int> Target::awaited(const TargetWait& wait) const {
  if (!wait.publication) return {wait.rank};
  return {wait.publication->missing.begin(), wait.publication->missing.end()};
}

Nanos Target::supervise(Nanos now) {
  const auto lock = acquire_last();
  Nanos next = now + kTick;
  for (const auto& wait : Waits(waits_)) {
    if (wait->is_done()) continue;
    next = std::min(next, wait->deadline);
    SharedFailure failure = find_failure(*wait, awaited(*wait), now);
    if (!failure) continue;
    if (failure->kind != Failure::Kind::kClosed) {
      for (const int rank : awaited(*wait)) drain(rank);
      finish_waits();
      if (wait->is_done() || !(failure = find_failure(*wait, awaited(*wait), now))) continue;
    }
    if (wait->window && failure->kind == Failure::Kind::kLost &&
        failure->blames.front().rank == wait->rank) {
      wait->window->quits.emplace(wait->rank, failure->blames.front());
    }
    record_loss(*wait, *failure);
    finish(*wait, std::move(failure));
    waits_.remove(wait);
  }
  return next;
}

void Target::abandon(Operation& call, const std::string& why) {
  const auto lock = acquire();
  if (call.is_done()) return;
  call.cancelled = why.empty();
  finish(call, why.empty() ? nullptr : given_up(call, why));
  waits_.remove_if([&](const auto& wait) { return wait.get() == &call; });
}

void Target::undo(Operation& call) {
  const auto lock = acquire();
  TargetWait& wait = static_cast<TargetWait&>(call);
  if (!wait.window || wait.failure || std::exchange(wait.cancelled, true)) return;
  ++wait.window->notifications[{wait.rank, wait.summary.number}], waits_changed_ = true;
  finish_waits();
}

void Target::forget(const Membership& membership, const SharedFailure& ending) {
  const auto lock = acquire();
  waits_.remove_if([&](const auto& wait) {
    return wait->membership.get() == &membership && (finish(*wait, ending), true);
  });
  for (auto next = publications_.begin(); next != publications_.end();) {
    const std::shared_ptr<Publication> publication = next++->second;
    if (publication->membership.get() == &membership)
      retire(*publication, Publication::State::kWithdrawn);
  }
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    auto& fetches = peers_[rank].fetches;
    for (auto next = fetches.begin(); next != fetches.end();) {
      const auto& [ticket, fetch] = *next++;
      if (fetch.name.first == membership.health->id) end_fetch(rank, ticket, false);
    }
  }
}

bool Target::delivered() {
  const auto lock = acquire();
  return std::ranges::all_of(peers_,
                             [](Peer& peer) { return peer.ended || peer.channel.delivered(); });
}

void Target::shut() {
  const auto lock = acquire();
  active_.retain([](int) { return false; });
  peers_.clear();
}

}  // namespace coterie::rma
