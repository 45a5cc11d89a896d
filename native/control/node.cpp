#include "control/node.hpp"

#include <algorithm>

namespace coterie {
namespace {

// In a larger group, links that only carried a departure would take too many descriptors. Its
// members learn of one when they wait for that rank, or when its process ends.
constexpr std::size_t kMostToldOfLeaving = 32;
constexpr std::size_t kMostForgotten = 1024;

os::Fd take(std::deque<os::Fd>& passed) {
  if (passed.empty()) throw BadFrame();
  os::Fd fd = std::move(passed.front());
  passed.pop_front();
  return fd;
}

Frame failure_frame(const Ledger& ledger) {
  Frame frame(Topic::kFailure);
  ledger.failure->write(frame.number(ledger.id));
  return frame;
}

Frame gone_frame(const Blame& end) {
  Frame frame(Topic::kGone);
  end.write(frame);
  return frame;
}

}  // namespace

Node::Node(int rank, const Key& key, std::vector<os::Address> addresses,
           std::vector<os::Fd> listeners, verbs::Fabric fabric)
    : rank_(rank), peers_(addresses.size()) {
  for (int i = 0; i < size(); ++i) peers_[i].local = i == rank || addresses[i].is_unix();
  switchboard_.emplace(static_cast<Owner&>(*this), poller_, rank, key, std::move(addresses),
                       std::move(listeners), std::move(fabric));
  poller_.watch(*doorbell_.event(), os::Poller::kRead, kEventTag);

  Frame hello(Topic::kHello);
  hello.pass(doorbell_.segment()).pass(doorbell_.event()).pass(Arena::get().segment());
  for (int i = 0; i < size(); ++i) {
    spans_hosts_ |= !peers_[i].local;
    if (peers_[i].local) tell(i, hello, i < rank);
  }
  link_to_next();
}

std::shared_ptr<Ledger> Node::ledger(std::uint64_t group) {
  std::shared_ptr<Ledger>& entry = ledgers_[group];
  if (!entry) entry = std::make_shared<Ledger>(group);
  return entry;
}

// A late frame must not begin a forgotten group's ledger anew, since nothing would ever end it.
std::shared_ptr<Ledger> Node::ledger_unless_forgotten(std::uint64_t group) {
  return !ledgers_.contains(group) && has_closed(group) ? nullptr : ledger(group);
}

std::shared_ptr<Ledger> Node::ledger_unless_closed(std::uint64_t group) {
  return has_closed(group) ? nullptr : ledger(group);
}

bool Node::has_closed(std::uint64_t group) const {
  const auto found = ledgers_.find(group);
  if (found != ledgers_.end()) return found->second->closed;
  return std::ranges::find(forgotten_, group) != forgotten_.end();
}

void Node::tell(int peer, const Frame& frame, bool dial) {
  if (peer == rank_ || peers_[peer].end || !switchboard_) return;
  if (dial) switchboard_->link(peer);
  if (peers_[peer].local || switchboard_->is_linked(peer)) switchboard_->send(peer, frame);
}

void Node::tell_members(const Ledger& ledger, const Frame& frame, bool dial) {
  for (const int member : ledger.members) {
    if (!ledger.departures.contains(member)) tell(member, frame, dial);
  }
}

void Node::announce() {
  news_.fetch_add(1, std::memory_order_release);
  doorbell_.ring(Doorbell::kEveryLane);
}

void Node::share_outbox(std::uint64_t lane, int peer, std::size_t reader, os::SharedFd segment) {
  tell(peer, Frame(Topic::kOutbox).number(lane).number(reader).pass(std::move(segment)), false);
}

void Node::request_stream(Ledger& lane, int peer) {
  if (peers_[peer].end || lane.closed || !lane.dialed.insert(peer).second) return;
  if (peer < rank_) return tell(peer, Frame(Topic::kDial).number(lane.id), true);
  switchboard_->link(peer);  // it is the control link that notices a death or a cut
  switchboard_->dial_stream(peer, lane.id);
}

void Node::request_drain(int peer) {
  // Requests would pile up for a frozen rank.
  if (switchboard_ && !switchboard_->has_unsent(peer)) tell(peer, Frame(Topic::kDrain), true);
}

void Node::quit(int peer, std::uint64_t window, Cause cause, const std::string& why, bool dial) {
  tell(peer, Frame(Topic::kQuit).number(window).choice(cause).text(why), dial);
}

Frame Node::report(const Ledger& ledger, const Standing& standing, Nanos asking,
                   Nanos answering) const {
  Frame frame(Topic::kReport);
  frame.number(ledger.id).number(asking).number(answering);
  standing.write(frame.number(ledger.issued).number(ledger.completed));
  return frame;
}

void Node::ask(Ledger& ledger, int member, Nanos now) {
  if (member == rank_ || ledger.departures.contains(member)) return;
  Report& latest = ledger.reports[member];
  // Questions would pile up for a frozen rank until its link timed out.
  if (latest.asked > latest.answered) return;
  tell(member, report(ledger, ledger.standing, latest.asked = now, 0), true);
}

void Node::refuse(Ledger& ledger, std::uint64_t call, const std::string& text) {
  ledger.note_refusal(call, rank_, text);
  tell_members(ledger, report(ledger, {call, 0, 0, text}, 0, 0), false);
}

void Node::adopt(Ledger& ledger, Failure failure, bool first_hand) {
  const bool aborts = failure.kind == Failure::Kind::kClosed && !ledger.ending;
  if (ledger.closed || (ledger.failure && ledger.failure->call <= failure.call && !aborts)) return;
  if (failure.kind == Failure::Kind::kLost) {
    for (const Blame& blame : failure.blames) {
      if (blame.cause != Cause::kGaveUp) ledger.missed.insert(blame.rank);
    }
  }
  ledger.failure = std::make_shared<Failure>(std::move(failure));
  if (aborts) ledger.ending = ledger.failure;
  ledger.broken_from = ledger.failure->call;
  // Passing it on puts the cause ahead of this rank's own exit on every link.
  tell_members(ledger, failure_frame(ledger), first_hand);
  announce();
}

void Node::tell_departure(const Ledger& ledger, int peer, bool dial) {
  if (ledger.failure) tell(peer, failure_frame(ledger), dial);
  Frame frame(Topic::kLeave);
  frame.number(ledger.id).number(ledger.completed).number(peers_[peer].messages_sent);
  tell(peer, frame.text(ledger.last_error), dial);
}

void Node::leave(Ledger& ledger, const std::string& error, bool for_good) {
  ledger.last_error = error;
  const bool dial = !for_good && ledger.members.size() <= kMostToldOfLeaving;
  for (const int member : ledger.members) tell_departure(ledger, member, dial);
  ledger.closed = true;
  ledger.ending = std::make_shared<Failure>(
      Failure{Failure::Kind::kClosed, 0, {{rank_, Cause::kClosed, error}}});
  ledger.broken_from = 0;
  ledger.endpoints.clear();
  ledger.reports.clear();
  ledger.refusals.clear();
  announce();
  forget_if_over(ledger);
}

void Node::forget_if_over(const Ledger& ledger) {
  const auto is_gone = [&](int member) {
    return member == rank_ || peers_[member].end || ledger.departures.contains(member);
  };
  if (!ledger.closed || !std::ranges::all_of(ledger.members, is_gone)) return;
  if (forgotten_.size() == kMostForgotten) forgotten_.pop_front();
  forgotten_.push_back(ledger.id);
  ledgers_.erase(forgotten_.back());
}

void Node::say_goodbye(const std::string& error) {
  leaving_ = true;
  for (int peer = 0; peer < size(); ++peer) {
    tell(peer, Frame(Topic::kGoodbye).text(error), peers_[peer].local);
  }
}

bool Node::has_unsent() const {
  for (int peer = 0; peer < size(); ++peer) {
    if (switchboard_->has_unsent(peer)) return true;
  }
  return false;
}

void Node::hang_up() {
  switchboard_.reset();
  ledgers_.clear();
  for (Peer& peer : peers_) peer.doorbell.reset(), peer.arena.reset();
}

void Node::on_frame(int rank, Fields fields, std::deque<os::Fd>& passed) {
  Peer& peer = peers_[rank];
  switch (fields.choice(Topic::kShortage)) {
    case Topic::kHello: {
      if (peer.doorbell) throw BadFrame();
      auto segment = std::make_shared<os::Fd>(take(passed));
      peer.doorbell = std::make_unique<Doorbell>(segment, std::make_shared<os::Fd>(take(passed)));
      peer.doorbell->drop_segment();
      peer.arena = std::make_unique<ArenaView>(take(passed));
      return announce();
    }
    case Topic::kOutbox: {
      const os::Fd segment = take(passed);
      if (const auto lane = ledger_unless_closed(fields.number())) {
        lane->endpoints[rank] = {os::Mapping(segment), fields.number()};
      }
      return announce();
    }
    case Topic::kDial:
      if (const auto lane = ledger_unless_closed(fields.number())) request_stream(*lane, rank);
      return;
    case Topic::kDrain:
      peer.wants_drain = true;
      drain_requested_ = true;
      return announce();
    case Topic::kReport:
      if (const auto group = ledger_unless_forgotten(fields.number())) {
        on_report(rank, *group, fields);
      }
      return;
    case Topic::kFailure:
      if (const auto group = ledger_unless_closed(fields.number())) {
        adopt(*group, Failure::read(fields, size()), false);
      }
      return;
    case Topic::kLeave:
      if (const auto group = ledger_unless_forgotten(fields.number())) {
        on_departure(rank, *group, fields);
      }
      return;
    case Topic::kCouncil:
      if (const auto group = ledger_unless_closed(fields.number())) {
        hear_council(*group, rank, fields, size());
      }
      return announce();
    case Topic::kGoodbye:
      peer.goodbye = fields.text();
      return;
    case Topic::kQuit:
      quits_.push_back({fields.number(), {rank, fields.choice(Cause::kRevoked), fields.text()}});
      return announce();
    case Topic::kGone: {
      const Blame end = Blame::read(fields, size(), Cause::kLeft);
      // Hearsay could overtake that rank's own last frames, so it counts only without a link.
      if (end.rank != rank_ && !switchboard_->is_open(end.rank)) record_end(end);
      return;
    }
    case Topic::kShortage: {
      const int about = fields.number_below(size());
      if (about != rank_) record_shortages(about, fields.number());
      return;
    }
  }
}

void Node::on_report(int peer, Ledger& ledger, Fields& fields) {
  const Nanos asking = fields.number(), answering = fields.number();
  const std::uint64_t issued = fields.number(), completed = fields.number();
  const Standing standing = Standing::read(fields);
  if (ledger.closed) {
    if (asking) tell_departure(ledger, peer, false);
    return;
  }
  Report& latest = ledger.reports[peer];
  if (answering) latest.answered = answering, latest.issued = issued, latest.completed = completed;
  if (standing.signature) {
    latest.standing = standing;
  } else if (standing.call != kNoCall) {
    ledger.note_refusal(standing.call, peer, standing.text);
  }
  if (asking) {
    if (ledger.failure) tell(peer, failure_frame(ledger), false);
    const auto refused = ledger.refusals.find(standing.call);
    if (refused != ledger.refusals.end() && refused->second.contains(rank_)) {
      tell(peer, report(ledger, {standing.call, 0, 0, refused->second[rank_]}, 0, asking), false);
    } else {
      tell(peer, report(ledger, ledger.standing, 0, asking), false);
    }
  }
  news_.fetch_add(1, std::memory_order_release);
  doorbell_.ring(Doorbell::bit_of(ledger.id));
}

// It comes a second time if a question from this rank crossed the first.
void Node::on_departure(int peer, Ledger& ledger, Fields& fields) {
  ledger.departures.emplace(peer, Departure{fields.number(), fields.number(), fields.text()});
  // Nothing in its outbox can complete a call, and this rank may be many groups behind.
  if (peers_[peer].local && ledger.departures.at(peer).completed == 0) ledger.endpoints.erase(peer);
  ledger.closed ? forget_if_over(ledger) : announce();
}

void Node::on_stream(int peer, std::uint64_t id, std::unique_ptr<Wire> wire) {
  const auto lane = ledger_unless_closed(id);
  if (!lane) return;
  lane->dialed.insert(peer);
  lane->endpoints[peer].wire = std::move(wire);
  announce();
}

void Node::on_ending(int rank, Ending ending, const std::string& detail) {
  const Peer& peer = peers_[rank];
  if (peer.goodbye) return record_end({rank, Cause::kLeft, *peer.goodbye});
  const Cause cause = ending == Ending::kHungUp    ? Cause::kDied
                      : ending == Ending::kRefused ? Cause::kVanished
                                                   : Cause::kUnreachable;
  record_end({rank, cause, detail});
}

// Ranks on different hosts link only when they need to. So that each still hears of every death,
// they form a ring along which such news travels.
void Node::record_end(Blame end) {
  Peer& peer = peers_[end.rank];
  const bool knows_more = peer.end && peer.end->cause == Cause::kVanished &&
                          (end.cause == Cause::kDied || end.cause == Cause::kLeft);
  if (peer.end && !knows_more) return;
  if (!peer.end) peer.ended_at = os::now();
  peer.end = end;
  switchboard_->give_up(end.rank);
  // A rank that this one can't reach may be fine for the others.
  if (end.cause != Cause::kUnreachable && next_ >= 0) tell(next_, gone_frame(end), false);
  link_to_next();
  for (auto next = ledgers_.begin(); next != ledgers_.end();) forget_if_over(*next++->second);
  announce();
}

// That rank can open no link, so the news spreads over those that there are. They include the ring.
void Node::record_shortages(int rank, std::uint64_t count) {
  if (count <= peers_[rank].shortages) return;
  peers_[rank].shortages = count;
  if (rank != rank_ && !spans_hosts_) return;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank) tell(peer, Frame(Topic::kShortage).number(rank).number(count), false);
  }
}

std::vector<Blame> Node::blame_shortages(std::vector<Blame> blames) const {
  if (is_out_of_descriptors(rank_)) {
    // Only an answer tells this rank anything about another.
    std::erase_if(blames, [](const Blame& blame) { return blame.cause != Cause::kAbsent; });
    blames.push_back({rank_, Cause::kNoDescriptors, ""});
  }
  for (Blame& blame : blames) {
    if (is_out_of_descriptors(blame.rank)) blame.cause = Cause::kNoDescriptors;
  }
  return blames;
}

void Node::link_to_next() {
  if (!spans_hosts_ || leaving_ || (next_ >= 0 && !peers_[next_].end)) return;
  next_ = (rank_ + 1) % size();
  while (peers_[next_].end) next_ = (next_ + 1) % size();
  if (next_ != rank_) switchboard_->link(next_);
  for (const Peer& peer : peers_) {  // what its predecessor may not have passed on
    if (peer.end && peer.end->cause != Cause::kUnreachable) {
      tell(next_, gone_frame(*peer.end), false);
    }
  }
}

}  // namespace coterie
