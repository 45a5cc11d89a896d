#include "rma/origin.hpp"

#include "engine/wait.hpp"
#include "rma/relay.hpp"

namespace coterie::rma {
namespace {

// Longer than the pause between two calls of a target that is busy with one-sided calls itself.
constexpr Nanos kBeforeWake = 20 * kMicrosecond;

// A rank's queue to itself.
class Loop final : public Queue {
 public:
  Loop(Target& target, Window& window) : target_(target), window_(window) {}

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
    : Endpoint(control, Doorbell::kOrigin), target_(target) {
  for (int rank = 0; rank < control.size(); ++rank) peers_.emplace_back(control, rank);
}

void Origin::submit(const std::shared_ptr<Window>& window, int member,
                    std::shared_ptr<Transfer> transfer) {
  const auto lock = enter();
  if (window->ending) return finish(*transfer, window->ending);
  Window::Link& link = *window->links.at(member);
  const int rank = window->membership->ranks[member];
  // A mapped window outlives its rank, so nothing else would show that it is gone.
  if (const std::uint64_t news = control_.news(); std::exchange(link.news, news) != news) {
    if (const SharedFailure failure = verdict(*transfer, {&rank, 1}, {})) {
      link.news = 0;
      return record(*transfer, *failure), finish(*transfer, failure);
    }
  }
  if (link.failure) return finish(*transfer, link.failure);

  Peer& peer = peers_[rank];
  if (!link.flow) {
    std::unique_ptr<Queue> served = std::make_unique<Loop>(target_, *window);
    if (rank != control_.rank()) {
      served = std::make_unique<Relay>(peer.line, window->id, window->policy.depth);
    }
    link.flow.emplace(window->policy, window->memory, std::move(served), std::move(link.direct));
  }
  const Use use{window, &link};
  const bool was_idle = link.flow->transfers().empty();
  link.flow->submit(transfer);
  if (was_idle) drive(rank, use);
  if (transfer->is_done()) return;

  if (was_idle) peer.uses.push_back(use);
  const Nanos now = os::now();
  transfer->start_clock(now);
  next_look_ = std::min({next_look_, transfer->deadline, now + kMillisecond});
  idle_ = false;
  wake_drivers();
}

bool Origin::apply(Window& window, int member, const Request& request) {
  const auto lock = enter();
  Window::Link& link = *window.links[member];
  return !window.ending && !link.failure && link.flow && link.news == control_.news() &&
         link.flow->apply(request);
}

Progress Origin::advance() {
  const auto lock = enter_last();
  bool moved = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peers_[rank].is_busy()) moved |= tend(rank);
  }
  update_idle();
  if (!moved) return Progress::kStalled;
  count_move();
  return Progress::kMoved;
}

bool Origin::tend(int rank) {
  Peer& peer = peers_[rank];
  const std::uint64_t activity = peer.line.activity();
  bool moved = false;
  try {
    peer.line.flush();
    moved = rank == control_.rank() ? collect_own() : receive(rank);
    moved |= send_notes(peer);
    if (!moved) peer.line.wake_if_unread(kBeforeWake);
  } catch (const std::exception& error) {
    for (const Use& use : peer.uses) {
      break_link(rank, *use.window, *use.link,
                 given_up(*use.link->flow->transfers().front(), error.what()));
    }
    peer.uses.clear();
    while (!peer.items.empty()) {
      Fetch& fetch = *peer.items.begin()->second.first;
      end(fetch, given_up(fetch, error.what()));
    }
  }
  std::erase_if(peer.uses, [&](const Use& use) {
    moved |= drive(rank, use);
    return use.link->flow->transfers().empty();
  });
  return moved || peer.line.activity() != activity;
}

bool Origin::receive(int rank) {
  Peer& peer = peers_[rank];
  const Header* const next = peer.line.header();
  if (!next) return false;
  const Header header = *next;
  bool taken;
  if (header.flags == kPart || header.flags == kRetract) {
    taken = receive_value(peer, header);
  } else {
    // A link that has broken since is not in use, and its replies are dropped.
    const auto use = std::ranges::find(peer.uses, header.signature,
                                       [](const Use& each) { return each.window->id; });
    taken = use == peer.uses.end() ? peer.line.payload() != nullptr
                                   : static_cast<Relay&>(use->link->flow->served()).receive(header);
  }
  if (taken) peer.line.release();
  return taken;
}

// Takes in what a rank has sent, within bounds: one that left a group may send on in others.
void Origin::drain(int rank) {
  for (std::size_t most = 4 * Line::kDepth; most > 0 && peers_[rank].is_busy() && tend(rank);) {
    --most;
  }
}

bool Origin::drive(int rank, const Use& use) {
  FlowControl& flow = *use.link->flow;
  bool moved = true;
  std::optional<Blame> blame;
  try {
    moved = flow.advance();
  } catch (const QueueError& error) {
    const Cause cause = cause_of(error.kind);
    blame = {cause == Cause::kGaveUp ? control_.rank() : rank, cause, error.what()};
  } catch (const std::exception& error) {
    blame = {control_.rank(), Cause::kGaveUp, error.what()};
  }
  while (const auto transfer = flow.take_done()) finish(*transfer);
  if (blame && !flow.transfers().empty()) {
    const Transfer& first = *flow.transfers().front();
    const SharedFailure known = verdict(first, {&rank, 1}, {});
    break_link(rank, *use.window, *use.link,
               known ? known : first.failure_of(Failure::Kind::kLost, {*blame}));
  }
  return moved;
}

// Later transfers count on earlier ones, so none can follow one that failed.
void Origin::break_link(int rank, const Window& window, Window::Link& link,
                        const SharedFailure& failure) {
  link.failure = failure;
  const auto transfers = link.flow->shut();
  {
    std::lock_guard lock(control_.mutex);
    const char* const fate = failure->kind == Failure::Kind::kDeadline ? " timed out" : " failed";
    const std::string text = transfers.empty() ? failure->during : transfers.front()->text();
    control_.quit(rank, window.id, Cause::kGaveUp, text + fate, true);
  }
  for (const auto& transfer : transfers) finish(*transfer, failure);
}

void Origin::arm() {
  const auto lock = enter_last();
  for (Peer& peer : peers_) {
    if (peer.is_busy()) peer.line.arm(true), peer.line.wake_if_unread(0);
    for (const Use& use : peer.uses) use.link->flow->arm(bell);
  }
}

Nanos Origin::supervise(Nanos now) {
  const auto lock = enter_last();
  const std::uint64_t news = control_.news();
  if (std::exchange(news_, news) != news || now >= next_look_) {
    next_look_ = now + kTick;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) supervise_links(rank, now);
    for (const auto& [key, fetch] : std::map(fetches_)) supervise_fetch(*fetch, now);
    std::lock_guard control_lock(control_.mutex);
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if ((peers_[rank].ended = control_.peer(rank).end.has_value())) peers_[rank].notes.clear();
    }
    update_idle();
  }
  for (const Peer& peer : peers_) {
    for (const Use& use : peer.uses) {
      if (use.link->flow->must_poll()) return std::min(next_look_, now + 100 * kMicrosecond);
    }
  }
  return next_look_;
}

void Origin::supervise_links(int rank, Nanos now) {
  Peer& peer = peers_[rank];
  const auto judge = [&](const Use& use) {
    const Transfer& urgent =
        **std::ranges::min_element(use.link->flow->transfers(), {}, &Transfer::deadline);
    next_look_ = std::min(next_look_, urgent.deadline);
    // A channel brings a refusal, but an adapter whose window has closed just falls silent.
    const auto closed =
        use.link->flow->is_direct() ? target_.closing_of(*use.window, rank) : std::nullopt;
    return closed ? urgent.failure_of(Failure::Kind::kLost, {*closed})
                  : verdict(urgent, {&rank, 1}, now);
  };
  for (const Use& use : std::vector(peer.uses)) {
    const auto& transfers = use.link->flow->transfers();
    SharedFailure failure = transfers.empty() ? nullptr : judge(use);
    if (!failure) continue;
    if (failure->kind == Failure::Kind::kLost) drain(rank);
    if (transfers.empty()) continue;
    record(*transfers.front(), *failure);
    break_link(rank, *use.window, *use.link, failure);
    std::erase_if(peer.uses, [&](const Use& each) { return each.link == use.link; });
  }
}

void Origin::update_idle() {
  idle_.store(std::ranges::none_of(peers_, &Peer::is_busy), std::memory_order_release);
}

void Origin::abandon(Call& call, const std::string& why) {
  const auto lock = enter();
  if (call.is_done()) return;
  if (const auto fetch =
          std::ranges::find(fetches_, &call, [](auto& each) -> Call* { return each.first; });
      fetch != fetches_.end()) {
    call.cancelled = why.empty();
    end(*fetch->first, why.empty() ? nullptr : given_up(call, why));
  } else if (!why.empty()) {
    const int rank = call.membership->ranks[call.summary.peer];
    std::erase_if(peers_[rank].uses, [&](const Use& use) {
      if (&*use.link->flow != static_cast<Transfer&>(call).flow) return false;
      return break_link(rank, *use.window, *use.link, given_up(call, why)), true;
    });
  }
  update_idle();
}

void Origin::give_up(Window& window, int member, const std::string& text, const std::string& why) {
  const auto lock = enter();
  Window::Link& link = *window.links.at(member);
  if (window.ending || link.failure || !link.flow) return;
  const int rank = window.membership->ranks[member];
  const Blame blame{control_.rank(), Cause::kGaveUp, why};
  break_link(rank, window, link,
             std::make_shared<Failure>(Failure{Failure::Kind::kLost, kNoCall, {blame}, text}));
  std::erase_if(peers_[rank].uses, [&](const Use& use) { return use.link == &link; });
  update_idle();
}

void Origin::drop(const Window& window) {
  const auto lock = enter();
  if (window.ending) return;
  std::lock_guard control_lock(control_.mutex);
  for (const int rank : window.membership->ranks)
    control_.quit(rank, window.id, Cause::kLeft, "", true);
}

void Origin::close(Window& window, const SharedFailure& ending) {
  const auto lock = enter();
  target_.close(window, ending);
  for (int member = 0; member < std::ssize(window.links); ++member) {
    const int rank = window.membership->ranks[member];
    Window::Link& link = *window.links[member];
    std::erase_if(peers_[rank].uses, [&](const Use& use) { return use.link == &link; });
    link.direct.reset();
    if (link.flow) {
      for (const auto& transfer : link.flow->shut()) finish(*transfer, ending);
    }
    // The end of a group says so by itself.
    if (ending->blames.front().cause != Cause::kRevoked) continue;
    std::lock_guard control_lock(control_.mutex);
    control_.quit(rank, window.id, Cause::kRevoked, "has closed the window", link.flow.has_value());
  }
  update_idle();
}

void Origin::forget(const Membership& membership, const SharedFailure& ending) {
  const auto lock = enter();
  for (const auto& [key, fetch] : std::map(fetches_)) {
    if (fetch->membership.get() == &membership) end(*fetch, ending);
  }
  update_idle();
}

bool Origin::is_transferring(const Membership& membership, const Window* window) {
  const auto lock = enter();
  return std::ranges::any_of(peers_, [&](const Peer& peer) {
    return std::ranges::any_of(peer.uses, [&](const Use& use) {
      return use.window->membership.get() == &membership && (!window || use.window.get() == window);
    });
  });
}

bool Origin::delivered() {
  const auto lock = enter();
  std::lock_guard control_lock(control_.mutex);
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (!control_.peer(rank).end && !(peer.notes.empty() && peer.line.delivered())) return false;
  }
  return true;
}

void Origin::shut() {
  const auto lock = enter();
  peers_.clear();
  update_idle();
}

}  // namespace coterie::rma
