#include "rma/target.hpp"

#include "engine/wait.hpp"

namespace coterie::rma {

Target::Target(ControlPlane& control) : Endpoint(control, Doorbell::kTarget) {
  for (int rank = 0; rank < control.size(); ++rank) {
    peers_.emplace_back(control, rank);
    has_remote_peer_ |= !control.peer(rank).local;
  }
}

void Target::catch_up() {
  // Enough for a receipt, a fetch and the parts of its value.
  for (int rounds = 6; rounds > 0 && advance() == Progress::kMoved;) --rounds;
}

Progress Target::advance() {
  const auto lock = enter_last();
  bool moved = false, stuck = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (news_ != control_.news()) take_news();
    if (rank == control_.rank() || peers_[rank].ended) continue;
    try {
      moved |= serve(rank);
      stuck |= peers_[rank].line.is_stuck();
    } catch (const std::exception&) {
      stuck = true;  // out of memory or descriptors, perhaps only for now; origins have deadlines
    }
  }
  settle_all();
  busy_ = moved || stuck || !watches_.empty();
  if (!moved) return Progress::kStalled;
  count_move();
  return Progress::kMoved;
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
      stirred_ = true;
    }
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (!peers_[rank].ended && control_.peer(rank).end) ended.push_back(rank);
    }
  }
  for (const int rank : ended) {
    drain(rank);
    Peer& peer = peers_[rank];
    peer.ended = true;
    while (!peer.asks.empty()) end_ask(rank, peer.asks.begin()->first, false);
  }
}

bool Target::serve(int rank) {
  Peer& peer = peers_[rank];
  const std::uint64_t activity = peer.line.activity();
  peer.line.flush();
  const bool received = receive(rank);
  return send_value(peer) || received || peer.line.activity() != activity;
}

bool Target::receive(int rank) {
  Peer& peer = peers_[rank];
  peer.blocked = false;
  const Header* const next = peer.line.header();
  if (!next) return false;
  const Header header = *next;
  if (const std::uint32_t kind = header.flags & ~kWantsReply; kind == kChain || kind == kStore) {
    if (!receive_requests(rank, header)) return false;
  } else {
    const auto* const name = reinterpret_cast<const char*>(peer.line.payload());
    if (!name) return false;
    hear(rank, header, {name, header.size});
  }
  peer.line.release();
  return true;
}

// Reads what a rank has sent. That is bounded, since one that left a group may send on in others.
void Target::drain(int rank) {
  if (rank == control_.rank() || peers_[rank].ended) return;
  Line& line = peers_[rank].line;
  try {
    for (std::size_t most = 256 * Line::kDepth; most > 0; --most) {
      const std::uint64_t activity = line.activity();
      if (!receive(rank) && line.activity() == activity) break;
    }
  } catch (const std::exception&) {
  }
  busy_ = true;  // it may have asked for values
  count_move();
}

void Target::arm() {
  const auto lock = enter_last();
  for (Peer& peer : peers_) {
    if (!peer.ended) peer.line.arm(!peer.blocked);
  }
}

void Target::watch(std::shared_ptr<Watch> watch) {
  watch->start_clock(os::now());
  const auto lock = enter();
  if (const SharedFailure ending = ending_of(*watch->membership)) return finish(*watch, ending);
  settle_all();  // older ones come first
  if (settle(*watch)) return;
  watches_.push_back(std::move(watch));
  busy_ = true;
  wake_drivers();
}

// Finishes a watch if what it waits for has come, or never can.
bool Target::settle(Watch& watch) {
  if (watch.publication) {
    return watch.publication->state != Publication::State::kLive && (finish(watch), true);
  }
  Window& window = *watch.window;
  if (window.ending) return finish(watch, window.ending), true;
  if (const auto notice = window.notices.find({watch.rank, watch.summary.number});
      notice != window.notices.end()) {
    if (--notice->second == 0) window.notices.erase(notice);
    return finish(watch), true;
  }
  const auto quit = window.quits.find(watch.rank);
  if (quit == window.quits.end()) return false;
  return finish(watch, watch.failure_of(Failure::Kind::kLost, {quit->second})), true;
}

void Target::settle_all() {
  if (!std::exchange(stirred_, false)) return;
  watches_.remove_if([&](const auto& watch) { return settle(*watch); });
}

std::vector<int> Target::awaited(const Watch& watch) const {
  if (!watch.publication) return {watch.rank};
  return {watch.publication->missing.begin(), watch.publication->missing.end()};
}

Nanos Target::supervise(Nanos now) {
  const auto lock = enter_last();
  Nanos next = now + kTick;
  for (const auto& watch : Watches(watches_)) {
    if (watch->is_done()) continue;
    next = std::min(next, watch->deadline);
    SharedFailure failure = verdict(*watch, awaited(*watch), now);
    if (!failure) continue;
    if (failure->kind != Failure::Kind::kClosed) {
      for (const int rank : awaited(*watch)) drain(rank);
      settle_all();
      if (watch->is_done() || !(failure = verdict(*watch, awaited(*watch), now))) continue;
    }
    if (watch->window && failure->kind == Failure::Kind::kLost &&
        failure->blames.front().rank == watch->rank) {
      watch->window->quits.emplace(watch->rank, failure->blames.front());
    }
    record(*watch, *failure);
    finish(*watch, std::move(failure));
    watches_.remove(watch);
  }
  return next;
}

void Target::abandon(Call& call, const std::string& why) {
  const auto lock = enter();
  if (call.is_done()) return;
  call.cancelled = why.empty();
  finish(call, why.empty() ? nullptr : given_up(call, why));
  watches_.remove_if([&](const auto& watch) { return watch.get() == &call; });
}

void Target::take_back(Call& call) {
  const auto lock = enter();
  Watch& watch = static_cast<Watch&>(call);
  if (!watch.window || watch.failure || std::exchange(watch.cancelled, true)) return;
  ++watch.window->notices[{watch.rank, watch.summary.number}], stirred_ = true;
  settle_all();
}

void Target::forget(const Membership& membership, const SharedFailure& ending) {
  const auto lock = enter();
  watches_.remove_if([&](const auto& watch) {
    return watch->membership.get() == &membership && (finish(*watch, ending), true);
  });
  for (auto next = publications_.begin(); next != publications_.end();) {
    const std::shared_ptr<Publication> publication = next++->second;
    if (publication->membership.get() == &membership)
      retire(*publication, Publication::State::kWithdrawn);
  }
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    auto& asks = peers_[rank].asks;
    for (auto next = asks.begin(); next != asks.end();) {
      const auto& [ticket, ask] = *next++;
      if (ask.name.first == membership.health->id) end_ask(rank, ticket, false);
    }
  }
}

bool Target::delivered() {
  const auto lock = enter();
  return std::ranges::all_of(peers_,
                             [](Peer& peer) { return peer.ended || peer.line.delivered(); });
}

void Target::shut() {
  const auto lock = enter();
  peers_.clear();
}

}  // namespace coterie::rma
