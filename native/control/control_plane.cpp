#include "control/control_plane.hpp"

#include <algorithm>

namespace coterie {
namespace {

// In a larger group, links that only carried a departure would take too many descriptors. Its
// members learn of one when they wait for that rank, or when its process ends.
constexpr std::size_t kMostToldOfLeaving = 32;
constexpr std::size_t kMostForgotten = 4096;
// In a group of up to so many, whoever finds a failure links to all, and the others to none.
constexpr std::size_t kMostToldDirectly = 8;

os::Fd take(std::deque<os::Fd>& passed) {
  if (passed.empty()) throw BadFrame();
  os::Fd fd = std::move(passed.front());
  passed.pop_front();
  return fd;
}

Frame failure_frame(const GroupHealth& health) {
  Frame frame(Topic::kFailure);
  health.failure->write(frame.number(health.id));
  return frame;
}

Frame gone_frame(const Blame& end) {
  Frame frame(Topic::kGone);
  end.write(frame);
  return frame;
}

}  // namespace

ControlPlane::ControlPlane(int rank, const tls::Key& key, std::vector<os::Address> addresses,
                           std::vector<os::Fd> listeners, verbs::Fabric fabric)
    : rank_(rank),
      peers_(addresses.size()),
      spares_(
          std::in_place, [this] { record_shortages(rank_, peers_[rank_].shortages + 1); },
          [this] { wake_service(); }),
      local_links_(*this, poller_, *spares_, rank, key, addresses, listeners) {
  for (int i = 0; i < size(); ++i) peers_[i].local = i == rank || addresses[i].is_unix();
  for (int i = 0; i < size(); ++i) peers_[i].node = addresses[i].node;
  connections_.emplace(static_cast<Owner&>(*this), poller_, *spares_, local_links_, rank, key,
                       std::move(addresses), std::move(listeners), std::move(fabric));
  poller_.watch(local_links_.event(), os::Poller::kRead, kEventTag);

  Frame hello(Topic::kHello);
  hello.pass(local_links_.own_descriptor()).pass(Arena::get().segment());
  for (int i = 0; i < size(); ++i) {
    spans_hosts_ |= !peers_[i].local;
    if (peers_[i].local) tell(i, hello, false);
  }
  link_to_next();
  watch_next_local();
}

Nanos ControlPlane::serve(std::span<const std::uint64_t> tags) {
  for (const std::uint64_t tag : tags) {
    if (tag == kEventTag) {
      os::clear_event(local_links_.event());
    } else if (tag < Connections::kFirstTag) {
      doorbell().ring(tag);
    } else {
      connections_->on_ready(tag);
    }
  }
  const Nanos now = os::now();
  // The spares come first, since a link would keep a free descriptor for good.
  const Nanos spares = spares_->tend(now), connections = connections_->tend(now);
  return std::min({spares, connections, local_links_.tend(now)});
}

void ControlPlane::set_members(GroupHealth& health, std::vector<int> members) {
  health.members = std::move(members);
  // What came before could not be passed on.
  if (health.failure) spread(health, failure_frame(health), false);
  if (health.agreement.summons && !health.agreement.evicted) {
    spread(health, summons_frame(health), false);
  }
}

std::shared_ptr<GroupHealth> ControlPlane::health(std::uint64_t group) {
  std::shared_ptr<GroupHealth>& entry = groups_[group];
  if (!entry) entry = std::make_shared<GroupHealth>(group);
  return entry;
}

// A late frame must not begin a forgotten group's health record anew, since nothing would ever end
// it.
std::shared_ptr<GroupHealth> ControlPlane::health_unless_forgotten(std::uint64_t group) {
  return !groups_.contains(group) && has_closed(group) ? nullptr : health(group);
}

std::shared_ptr<GroupHealth> ControlPlane::health_unless_closed(std::uint64_t group) {
  return has_closed(group) ? nullptr : health(group);
}

bool ControlPlane::has_closed(std::uint64_t group) const {
  const auto found = groups_.find(group);
  if (found != groups_.end()) return found->second->closed;
  return is_forgotten_.contains(group);
}

void ControlPlane::tell(int peer, const Frame& frame, bool dial, bool may_wait) {
  if (peer == rank_ || peers_[peer].end || !connections_) return;
  if (dial && !peers_[peer].local) connections_->link(peer);
  if (peers_[peer].local || connections_->is_linked(peer))
    connections_->send(peer, frame, may_wait);
}

void ControlPlane::tell_members(const GroupHealth& health, const Frame& frame) {
  for (const int member : health.members) {
    if (!health.departures.contains(member)) tell(member, frame, false);
  }
}

// Those that lie 1, 2, 4 and so on places ahead, among the members that are still there.
std::vector<int> ControlPlane::fingers(const GroupHealth& health, bool first_hand) const {
  std::vector<int> members = health.members;
  if (members.empty()) return {};
  std::rotate(members.begin(), std::ranges::find(members, rank_), members.end());
  std::erase_if(members, [&](int member) {
    return member == rank_ || peers_[member].end || health.departures.contains(member);
  });
  if (health.members.size() <= kMostToldDirectly) return first_hand ? members : std::vector<int>();
  std::erase_if(members, [&](int member) { return health.missed.contains(member); });
  std::vector<int> found;
  for (std::size_t ahead = 1; ahead <= members.size(); ahead *= 2)
    found.push_back(members[ahead - 1]);
  return found;
}

void ControlPlane::spread(const GroupHealth& health, const Frame& frame, bool first_hand) {
  if (!connections_) return;
  for (const int member : fingers(health, first_hand)) {
    if (!peers_[member].local) connections_->link(member);
  }
  tell_members(health, frame);
}

void ControlPlane::announce() {
  news_.fetch_add(1, std::memory_order_release);
  doorbell().ring(Doorbell::kEveryChannel);
}

void ControlPlane::share_outbox(std::uint64_t channel, int peer, std::size_t reader,
                                os::SharedFd segment) {
  tell(peer, Frame(Topic::kOutbox).number(channel).number(reader).pass(std::move(segment)), false);
}

void ControlPlane::request_stream(GroupHealth& channel, int peer) {
  if (peers_[peer].end || channel.closed || !channel.dialed.insert(peer).second) return;
  if (peer < rank_) return tell(peer, Frame(Topic::kDial).number(channel.id), true);
  connections_->link(peer);  // it is the control link that notices a death or a cut
  connections_->dial_stream(peer, channel.id);
}

void ControlPlane::request_drain(int peer) {
  // Requests would pile up for a frozen rank.
  if (connections_ && !connections_->has_unsent(peer)) tell(peer, Frame(Topic::kDrain), true);
}

std::vector<int> ControlPlane::take_drain_requests() {
  has_drain_requests_ = false;
  return std::exchange(drain_requests_, {});
}

void ControlPlane::quit(int peer, std::uint64_t window, Cause cause, const std::string& why,
                        bool dial) {
  tell(peer, Frame(Topic::kQuit).number(window).choice(cause).text(why), dial);
}

Frame ControlPlane::report(const GroupHealth& health, const CurrentCall& current, Nanos asking,
                           Nanos answering) const {
  Frame frame(Topic::kReport);
  frame.number(health.id).number(asking).number(answering);
  current.write(frame.number(health.issued).number(health.completed));
  frame.number(health.agreement.entered);
  return frame;
}

void ControlPlane::ask(GroupHealth& health, int member, Nanos now) {
  if (member == rank_ || health.departures.contains(member)) return;
  Report& latest = health.reports[member];
  // Questions would pile up for a frozen rank until its link timed out.
  if (latest.asked > latest.answered) return;
  tell(member, report(health, health.current, latest.asked = now, 0), true);
}

void ControlPlane::refuse(GroupHealth& health, std::uint64_t call, const std::string& text) {
  health.note_refusal(call, rank_, text);
  tell_members(health, report(health, {call, 0, 0, text}, 0, 0));
}

void ControlPlane::adopt(GroupHealth& health, Failure failure, bool first_hand) {
  const bool aborts = failure.kind == Failure::Kind::kClosed && !health.ending;
  if (health.closed || (health.failure && health.failure->call <= failure.call && !aborts)) return;
  if (failure.kind == Failure::Kind::kLost) {
    for (const Blame& blame : failure.blames) {
      if (blame.cause != Cause::kGaveUp) health.missed.insert(blame.rank);
    }
  }
  health.failure = std::make_shared<Failure>(std::move(failure));
  if (aborts) health.ending = health.failure;
  health.broken_from = health.failure->call;
  // Passing it on puts the cause ahead of this rank's own exit on every link.
  spread(health, failure_frame(health), first_hand);
  announce();
}

void ControlPlane::tell_departure(const GroupHealth& health, int peer, bool dial, bool may_wait) {
  if (peer == rank_) return;
  if (health.failure) tell(peer, failure_frame(health), dial);
  Frame frame(Topic::kLeave);
  frame.number(health.id).number(health.completed).number(peers_[peer].messages_sent);
  tell(peer, frame.text(health.last_error), dial, may_wait);
}

void ControlPlane::leave(GroupHealth& health, const std::string& error, bool for_good) {
  health.last_error = error;
  const bool dial = !for_good && health.members.size() <= kMostToldOfLeaving;
  const bool may_wait = !for_good && error.empty() && !health.failure;
  for (const int member : health.members) tell_departure(health, member, dial, may_wait);
  health.closed = true;
  health.ending = std::make_shared<Failure>(
      Failure{Failure::Kind::kClosed, 0, {{rank_, Cause::kClosed, error}}});
  health.broken_from = 0;
  health.endpoints.clear();
  health.reports.clear();
  health.refusals.clear();
  announce();
  forget_if_over(health);
}

void ControlPlane::forget_if_over(const GroupHealth& health) {
  const auto is_gone = [&](int member) {
    return member == rank_ || peers_[member].end || health.departures.contains(member);
  };
  if (!health.closed || !std::ranges::all_of(health.members, is_gone)) return;
  if (forgotten_.size() == kMostForgotten) {
    is_forgotten_.erase(forgotten_.front());
    forgotten_.pop_front();
  }
  is_forgotten_.insert(health.id);
  forgotten_.push_back(health.id);
  groups_.erase(forgotten_.back());
}

void ControlPlane::say_goodbye(const std::string& error) {
  goodbye_ = Frame(Topic::kGoodbye).text(error);
  for (int peer = 0; peer < size(); ++peer) tell(peer, *goodbye_, peers_[peer].local);
}

bool ControlPlane::has_unsent() const {
  for (int peer = 0; peer < size(); ++peer) {
    if (connections_->has_unsent(peer)) return true;
  }
  return false;
}

void ControlPlane::hang_up() {
  local_links_.hang_up();  // first, so that a rank that sees a link end finds its socket gone too
  connections_.reset();
  spares_.reset();
  groups_.clear();
  for (Peer& peer : peers_) peer.arena.reset();
}

void ControlPlane::on_frame(int rank, Fields fields, std::deque<os::Fd>& passed) {
  Peer& peer = peers_[rank];
  switch (fields.choice(Topic::kShortage)) {
    case Topic::kHello:
      local_links_.on_hello(rank, take(passed));
      peer.arena = std::make_unique<ArenaView>(take(passed));
      return announce();
    case Topic::kOutbox: {
      const os::Fd segment = take(passed);
      if (const auto channel = health_unless_closed(fields.number())) {
        channel->endpoints[rank] = {os::Mapping(segment), fields.number()};
      }
      return announce();
    }
    case Topic::kDial:
      if (const auto channel = health_unless_closed(fields.number()))
        request_stream(*channel, rank);
      return;
    case Topic::kDrain:
      drain_requests_.push_back(rank);
      has_drain_requests_ = true, has_new_drain_request_ = true;
      return announce();
    case Topic::kReport:
      if (const auto group = health_unless_forgotten(fields.number())) {
        on_report(rank, *group, fields);
      }
      return;
    case Topic::kFailure:
      if (const auto group = health_unless_closed(fields.number())) {
        adopt(*group, Failure::read(fields, size()), false);
      }
      return;
    case Topic::kLeave:
      if (const auto group = health_unless_forgotten(fields.number())) {
        on_departure(rank, *group, fields);
      }
      return;
    case Topic::kAgreement:
      if (const auto group = health_unless_closed(fields.number())) {
        hear_agreement(*this, *group, rank, fields);
      }
      return announce();
    case Topic::kWelcome:
      return;
    case Topic::kGoodbye:
      peer.goodbye = fields.text();
      return;
    case Topic::kQuit:
      quits_.push_back({fields.number(), {rank, fields.choice(Cause::kRevoked), fields.text()}});
      return announce();
    case Topic::kGone: {
      const Blame end = Blame::read(fields, size(), Cause::kLeft);
      // Hearsay could overtake that rank's own last frames, so it counts only without a link.
      if (!peers_[end.rank].local && !connections_->is_open(end.rank)) record_end(end);
      return;
    }
    case Topic::kShortage: {
      const int about = fields.number_below(size());
      if (about != rank_) record_shortages(about, fields.number());
      return;
    }
  }
}

void ControlPlane::on_report(int peer, GroupHealth& health, Fields& fields) {
  const Nanos asking = fields.number(), answering = fields.number();
  const std::uint64_t issued = fields.number(), completed = fields.number();
  const CurrentCall current = CurrentCall::read(fields);
  const std::uint64_t entered = fields.number();
  if (health.closed) {
    if (asking) tell_departure(health, peer, false, false);
    return;
  }
  Report& latest = health.reports[peer];
  if (answering) latest.answered = answering, latest.issued = issued, latest.completed = completed;
  latest.entered = entered;
  if (current.signature) {
    latest.current = current;
  } else if (current.call != kNoCall) {
    health.note_refusal(current.call, peer, current.text);
  }
  if (asking) {
    if (health.failure) tell(peer, failure_frame(health), false);
    const auto refused = health.refusals.find(current.call);
    if (refused != health.refusals.end() && refused->second.contains(rank_)) {
      tell(peer, report(health, {current.call, 0, 0, refused->second[rank_]}, 0, asking), false);
    } else {
      tell(peer, report(health, health.current, 0, asking), false);
    }
  }
  news_.fetch_add(1, std::memory_order_release);
  doorbell().ring(Doorbell::bit_of(health.id));
}

// It comes a second time if a question from this rank crossed the first.
void ControlPlane::on_departure(int peer, GroupHealth& health, Fields& fields) {
  health.departures.emplace(peer, Departure{fields.number(), fields.number(), fields.text()});
  // Nothing in its outbox can complete a call, and this rank may be many groups behind.
  if (peers_[peer].local && health.departures.at(peer).completed == 0) health.endpoints.erase(peer);
  health.closed ? forget_if_over(health) : announce();
}

void ControlPlane::on_stream(int peer, std::uint64_t id, std::unique_ptr<ByteStream> byte_stream) {
  const auto channel = health_unless_closed(id);
  if (!channel) return;
  channel->dialed.insert(peer);
  channel->endpoints[peer].byte_stream = std::move(byte_stream);
  announce();
}

void ControlPlane::on_ending(int rank, Ending ending, const std::string& detail) {
  if (!peers_[rank].local) return record_end(rank, ending, detail);
  local_links_.on_link_end(rank, ending == Ending::kHungUp);
}

void ControlPlane::on_local_end(int rank, const std::string& trouble) {
  record_end(rank, trouble.empty() ? Ending::kHungUp : Ending::kUnreachable, trouble);
  watch_next_local();
}

void ControlPlane::watch_next_local() {
  const int next = local_links_.next_living();
  if (next != rank_ && !goodbye_) connections_->link(next);
}

void ControlPlane::record_end(int rank, Ending ending, const std::string& detail) {
  Peer& peer = peers_[rank];
  if (ending == Ending::kAltered) peer.was_altered = true, peer.end.reset();
  if (peer.goodbye && !peer.was_altered) return record_end({rank, Cause::kLeft, *peer.goodbye});
  const Cause cause = ending == Ending::kHungUp    ? Cause::kDied
                      : ending == Ending::kRefused ? Cause::kVanished
                                                   : Cause::kUnreachable;
  record_end({rank, cause, detail});
}

// Ranks on different hosts link only when they need to. So that each still hears of every death,
// they form a ring along which such news travels.
void ControlPlane::record_end(Blame end) {
  Peer& peer = peers_[end.rank];
  const bool knows_more = peer.end && peer.end->cause == Cause::kVanished &&
                          (end.cause == Cause::kDied || end.cause == Cause::kLeft);
  if (peer.end && !knows_more) return;
  if (!peer.ended_at) ended_.push_back(end.rank);
  if (!peer.end) peer.ended_at = os::now();
  peer.end = end;
  connections_->give_up(end.rank);
  // A rank that this one can't reach may be fine for the others.
  if (end.cause != Cause::kUnreachable && next_ >= 0) tell(next_, gone_frame(end), false);
  link_to_next();
  for (auto next = groups_.begin(); next != groups_.end();) forget_if_over(*next++->second);
  announce();
}

// That rank can open no link, so the news spreads over those that there are. They include the ring.
void ControlPlane::record_shortages(int rank, std::uint64_t count) {
  if (count <= peers_[rank].shortages) return;
  peers_[rank].shortages = count;
  if (rank != rank_ && !spans_hosts_) return;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank) tell(peer, Frame(Topic::kShortage).number(rank).number(count), false);
  }
}

std::vector<Blame> ControlPlane::blame_shortages(std::vector<Blame> blames) const {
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

void ControlPlane::link_to_next() {
  if (!spans_hosts_ || goodbye_ || (next_ >= 0 && !peers_[next_].end)) return;
  next_ = (rank_ + 1) % size();
  while (peers_[next_].end) next_ = (next_ + 1) % size();
  if (!peers_[next_].local) connections_->link(next_);
  for (const Peer& peer : peers_) {  // what its predecessor may not have passed on
    if (peer.end && peer.end->cause != Cause::kUnreachable) {
      tell(next_, gone_frame(*peer.end), false);
    }
  }
}

}  // namespace coterie
