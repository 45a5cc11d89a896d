#include "rma/origin.hpp"

#include "engine/wait.hpp"
#include "rma/channel_queue.hpp"

namespace coterie::rma {
namespace {

// Longer than the pause between two calls of a target that is busy with one-sided calls itself.
constexpr Nanos kBeforeWake = 20 * kMicrosecond;

// A rank's queue to itself.
class SelfQueue final : public Queue {
 public:
  SelfQueue(Target& target, Window& window) : target_(target), window_(window) {}

  Limits limits() const override { return {window_.policy.depth, window_.policy.depth, 256 << 10}; }
  std::size_t post(std::span<const Request> chain) override {
    target_.perform(window_, chain);
    done_ = chain.back().number;
    return chain.size();
  }
  bool apply(const Request& request) override {
    return target_.perform(window_, {&request, 1}), true;
  }
  std::uint64_t poll() override { return done_; }

 private:
  Target& target_;
  Window& window_;
  std::uint64_t done_ = 0;
};

Cause cause_of(QueueError::Kind kind) {
  return kind == QueueError::Kind::kRevoked       ? Cause::kRevoked
         : kind == QueueError::Kind::kUnreachable ? Cause::kUnreachable
                                                  : Cause::kGaveUp;
}

}  // namespace

Origin::Origin(ControlPlane& control, Target& target)
    : Endpoint(control, Doorbell::kOrigin),
      target_(target),
      channels_(control, PairChannels::kOrigin),
      busy_(control.size()) {
  for (int rank = 0; rank < control.size(); ++rank) peers_.emplace_back(channels_, rank);
}

void Origin::submit(const std::shared_ptr<Window>& window, int member,
                    std::shared_ptr<Transfer> transfer) {
  const auto lock = acquire();
  if (window->ending) return finish(*transfer, window->ending);
  Window::Route& route = *window->routes.at(member);
  const int rank = window->membership->ranks[member];
  // A mapped window outlives its rank, so nothing else would show that it is gone.
  if (const std::uint64_t news = control_.news(); std::exchange(route.news, news) != news) {
    if (const SharedFailure failure = find_failure(*transfer, {&rank, 1}, {})) {
      route.news = 0;
      return record_loss(*transfer, *failure), finish(*transfer, failure);
    }
  }
  if (route.failure) return finish(*transfer, route.failure);

  Peer& peer = peers_[rank];
  busy_.insert(rank);
  if (!route.flow_control) {
    std::unique_ptr<Queue> served = std::make_unique<SelfQueue>(target_, *window);
    if (rank != control_.rank()) {
      served = std::make_unique<ChannelQueue>(peer.channel, window->id, window->policy.depth);
    }
    route.flow_control.emplace(window->policy, window->memory, std::move(served),
                               std::move(route.direct));
  }
  const ActiveRoute entry{window, &route};
  const bool was_idle = route.flow_control->transfers().empty();
  route.flow_control->submit(transfer);
  if (was_idle) advance_route(rank, entry);
  if (transfer->is_done()) return;

  if (was_idle) peer.active.push_back(entry);
  const Nanos now = os::now();
  transfer->start_clock(now);
  next_look_ = std::min({next_look_, transfer->deadline, now + kMillisecond});
  idle_ = false;
  wake_drivers();
}

bool Origin::apply(Window& window, int member, const Request& request) {
  const auto lock = acquire();
  Window::Route& route = *window.routes[member];
  return !window.ending && !route.failure && route.flow_control && route.news == control_.news() &&
         route.flow_control->apply(request);
}

Progress Origin::advance() {
  const auto lock = acquire_last();
  bool moved = false;
  busy_.for_each([&](int rank) {
    if (peers_[rank].is_busy()) moved |= advance_peer(rank);
  });
  update_idle();
  if (!moved) return Progress::kStalled;
  count_move();
  return Progress::kMoved;
}

bool Origin::advance_peer(int rank) {
  Peer& peer = peers_[rank];
  const std::uint64_t activity = peer.channel.activity();
  bool moved = false;
  try {
    peer.channel.flush();
    moved = rank == control_.rank() ? collect_own() : receive(rank);
    moved |= send_queued(peer);
    if (!moved) peer.channel.wake_if_unread(kBeforeWake);
  } catch (const std::exception& error) {
    for (const ActiveRoute& entry : peer.active) {
      fail_route(rank, *entry.window, *entry.route,
                 given_up(*entry.route->flow_control->transfers().front(), error.what()));
    }
    peer.active.clear();
    while (!peer.items.empty()) {
      Fetch& fetch = *peer.items.begin()->second.first;
      end(fetch, given_up(fetch, error.what()));
    }
  }
  std::erase_if(peer.active, [&](const ActiveRoute& entry) {
    moved |= advance_route(rank, entry);
    return entry.route->flow_control->transfers().empty();
  });
  return moved || peer.channel.activity() != activity;
}

bool Origin::receive(int rank) {
  Peer& peer = peers_[rank];
  const Header* const next = peer.channel.header();
  if (!next) return false;
  const Header header = *next;
  bool taken;
  if (header.flags == kPart || header.flags == kRetract) {
    taken = receive_value(peer, header);
  } else {
    // A route that has failed since is not active, and its replies are dropped.
    const auto entry = std::ranges::find(peer.active, header.signature,
                                         [](const ActiveRoute& each) { return each.window->id; });
    taken = entry == peer.active.end()
                ? peer.channel.payload() != nullptr
                : static_cast<ChannelQueue&>(entry->route->flow_control->served()).receive(header);
  }
  if (taken) peer.channel.release();
  return taken;
}

// Takes in what a rank has sent, within bounds: one that left a group may send on in others.
void Origin::drain(int rank) {
  for (std::size_t most = 4 * RmaChannel::kDepth;
       most > 0 && peers_[rank].is_busy() && advance_peer(rank);) {
    --most;
  }
}

bool Origin::advance_route(int rank, const ActiveRoute& entry) {
  FlowControl& flow_control = *entry.route->flow_control;
  bool moved = true;
  std::optional<Blame> blame;
  try {
    moved = flow_control.advance();
  } catch (const QueueError& error) {
    const Cause cause = cause_of(error.kind);
    blame = {cause == Cause::kGaveUp ? control_.rank() : rank, cause, error.what()};
  } catch (const std::exception& error) {
    blame = {control_.rank(), Cause::kGaveUp, error.what()};
  }
  while (const auto transfer = flow_control.take_done()) finish(*transfer);
  if (blame && !flow_control.transfers().empty()) {
    const Transfer& first = *flow_control.transfers().front();
    const SharedFailure known = find_failure(first, {&rank, 1}, {});
    fail_route(rank, *entry.window, *entry.route,
               known ? known : first.failure_of(Failure::Kind::kLost, {*blame}));
  }
  return moved;
}

// Later transfers count on earlier ones, so none can follow one that failed.
void Origin::fail_route(int rank, const Window& window, Window::Route& route,
                        const SharedFailure& failure) {
  route.failure = failure;
  const auto transfers = route.flow_control->shut();
  {
    std::lock_guard lock(control_.mutex);
    const char* const fate = failure->kind == Failure::Kind::kDeadline ? " timed out" : " failed";
    const std::string text = transfers.empty() ? failure->during : transfers.front()->text();
    control_.quit(rank, window.id, Cause::kGaveUp, text + fate, true);
  }
  for (const auto& transfer : transfers) finish(*transfer, failure);
}

void Origin::arm() {
  const auto lock = acquire_last();
  busy_.for_each([&](int rank) {
    Peer& peer = peers_[rank];
    if (peer.is_busy()) peer.channel.arm(true), peer.channel.wake_if_unread(0);
    for (const ActiveRoute& entry : peer.active) entry.route->flow_control->arm(bell);
  });
}

Nanos Origin::supervise(Nanos now) {
  const auto lock = acquire_last();
  if (peers_.empty()) return kNever;  // the world has ended
  const std::uint64_t news = control_.news();
  if (std::exchange(news_, news) != news || now >= next_look_) {
    next_look_ = now + kTick;
    busy_.for_each([&](int rank) { supervise_routes(rank, now); });
    for (const auto& [key, fetch] : std::map(fetches_)) supervise_fetch(*fetch, now);
    std::lock_guard control_lock(control_.mutex);
    for (const int rank : control_.ended()) {
      Peer& peer = peers_[rank];
      peer.ended = true, peer.outgoing.clear(), peer.channel.give_up();
    }
    update_idle();
  }
  bool must_poll = false;
  busy_.for_each([&](int rank) {
    for (const ActiveRoute& entry : peers_[rank].active) {
      must_poll |= entry.route->flow_control->must_poll();
    }
  });
  return must_poll ? std::min(next_look_, now + 100 * kMicrosecond) : next_look_;
}

void Origin::supervise_routes(int rank, Nanos now) {
  Peer& peer = peers_[rank];
  const auto failure_of = [&](const ActiveRoute& entry) {
    const Transfer& urgent =
        **std::ranges::min_element(entry.route->flow_control->transfers(), {}, &Transfer::deadline);
    next_look_ = std::min(next_look_, urgent.deadline);
    // A channel brings a refusal, but an adapter whose window has closed just falls silent.
    const auto closed = entry.route->flow_control->is_direct()
                            ? target_.closing_of(*entry.window, rank)
                            : std::nullopt;
    return closed ? urgent.failure_of(Failure::Kind::kLost, {*closed})
                  : find_failure(urgent, {&rank, 1}, now);
  };
  for (const ActiveRoute& entry : std::vector(peer.active)) {
    const auto& transfers = entry.route->flow_control->transfers();
    SharedFailure failure = transfers.empty() ? nullptr : failure_of(entry);
    if (!failure) continue;
    if (failure->kind == Failure::Kind::kLost) drain(rank);
    if (transfers.empty()) continue;
    record_loss(*transfers.front(), *failure);
    fail_route(rank, *entry.window, *entry.route, failure);
    std::erase_if(peer.active, [&](const ActiveRoute& each) { return each.route == entry.route; });
  }
}

void Origin::update_idle() {
  busy_.retain([&](int rank) { return !peers_.empty() && peers_[rank].is_busy(); });
  idle_.store(busy_.empty(), std::memory_order_release);
}

void Origin::abandon(Operation& call, const std::string& why) {
  const auto lock = acquire();
  if (call.is_done()) return;
  if (const auto fetch =
          std::ranges::find(fetches_, &call, [](auto& each) -> Operation* { return each.first; });
      fetch != fetches_.end()) {
    call.cancelled = why.empty();
    end(*fetch->first, why.empty() ? nullptr : given_up(call, why));
  } else if (!why.empty()) {
    const int rank = call.membership->ranks[call.summary.peer];
    std::erase_if(peers_[rank].active, [&](const ActiveRoute& entry) {
      if (&*entry.route->flow_control != static_cast<Transfer&>(call).flow_control) return false;
      return fail_route(rank, *entry.window, *entry.route, given_up(call, why)), true;
    });
  }
  update_idle();
}

void Origin::give_up(Window& window, int member, const std::string& text, const std::string& why) {
  const auto lock = acquire();
  Window::Route& route = *window.routes.at(member);
  if (window.ending || route.failure || !route.flow_control) return;
  const int rank = window.membership->ranks[member];
  const Blame blame{control_.rank(), Cause::kGaveUp, why};
  fail_route(rank, window, route,
             std::make_shared<Failure>(Failure{Failure::Kind::kLost, kNoCall, {blame}, text}));
  std::erase_if(peers_[rank].active,
                [&](const ActiveRoute& entry) { return entry.route == &route; });
  update_idle();
}

void Origin::drop(const Window& window) {
  const auto lock = acquire();
  if (window.ending) return;
  std::lock_guard control_lock(control_.mutex);
  for (const int rank : window.membership->ranks)
    control_.quit(rank, window.id, Cause::kLeft, "", true);
}

void Origin::close(Window& window, const SharedFailure& ending) {
  const auto lock = acquire();
  target_.close(window, ending);
  for (int member = 0; member < std::ssize(window.routes); ++member) {
    const int rank = window.membership->ranks[member];
    Window::Route& route = *window.routes[member];
    std::erase_if(peers_[rank].active,
                  [&](const ActiveRoute& entry) { return entry.route == &route; });
    route.direct.reset();
    if (route.flow_control) {
      for (const auto& transfer : route.flow_control->shut()) finish(*transfer, ending);
    }
    // The end of a group says so by itself.
    if (ending->blames.front().cause != Cause::kRevoked) continue;
    std::lock_guard control_lock(control_.mutex);
    control_.quit(rank, window.id, Cause::kRevoked, "has closed the window",
                  route.flow_control.has_value());
  }
  update_idle();
}

void Origin::forget(const Membership& membership, const SharedFailure& ending) {
  const auto lock = acquire();
  for (const auto& [key, fetch] : std::map(fetches_)) {
    if (fetch->membership.get() == &membership) end(*fetch, ending);
  }
  update_idle();
}

bool Origin::is_transferring(const Membership& membership, const Window* window) {
  const auto lock = acquire();
  return std::ranges::any_of(peers_, [&](const Peer& peer) {
    return std::ranges::any_of(peer.active, [&](const ActiveRoute& entry) {
      return entry.window->membership.get() == &membership &&
             (!window || entry.window.get() == window);
    });
  });
}

bool Origin::delivered() {
  const auto lock = acquire();
  std::lock_guard control_lock(control_.mutex);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (!control_.peer(rank).end && !(peer.outgoing.empty() && peer.channel.delivered()))
      return false;
  }
  return true;
}

void Origin::shut() {
  const auto lock = acquire();
  peers_.clear();
  update_idle();
}

}  // namespace coterie::rma
