#include "control/local_links.hpp"

#include "transport/hmac.hpp"

namespace coterie {
namespace {

using shm::RankSegment;

constexpr Nanos kRetryAfter = 10 * kMillisecond;
// So a death that only frozen ranks have links to shows within half a second.
constexpr Nanos kBetweenPatrols = 200 * kMillisecond, kPatrolLasts = 300 * kMillisecond;

// As coterie/_bootstrap/sockets.py names them.
std::string wake_name(const std::string& name) { return name + "-wake"; }
std::string listener_name(const std::string& name) { return name + "-segments"; }

// What comes before a frame that passes descriptors. A signature of both follows.
struct Route {
  std::uint64_t from, to;
};

}  // namespace

LocalLinks::LocalLinks(Owner& owner, os::Poller& poller, SpareDescriptors& spares, int rank,
                       const tls::Key& key, const std::vector<os::Address>& addresses,
                       std::vector<os::Fd>& sockets)
    : owner_(owner),
      poller_(poller),
      spares_(spares),
      rank_(rank),
      key_(key.begin(), key.end()),
      indices_(addresses.size(), -1) {
  for (int each = 0; each < std::ssize(addresses); ++each) {
    if (each != rank && !addresses[each].is_unix()) continue;
    indices_[each] = size();
    peers_.push_back({each, addresses[each].host});
  }
  descriptor_ = os::make_segment(RankSegment::size(size()), false);
  os::reserve(*descriptor_, 0, RankSegment::offset_of(0, size()));
  peer_of(rank).segment =
      std::make_unique<RankSegment>(*descriptor_, size(), [this] { os::raise_event(*event_); });
  own().doorbell().start();
  os::random_bytes(std::as_writable_bytes(std::span(&mark_, 1)));
  own().standing().mark = mark_;
  own().standing().mark_address = reinterpret_cast<std::uintptr_t>(&mark_);

  os::Fd wake_socket = os::take_socket(sockets, os::SocketKind::kDatagram);
  os::Fd listener = os::take_socket(sockets, os::SocketKind::kPacket);
  if (size() == 1) return;
  wake_socket_ = std::make_shared<os::Fd>(std::move(wake_socket));
  poller.watch(*wake_socket_, os::Poller::kRead, kTag);
  listener_ = std::move(listener);
  arrivals_.emplace().watch(listener_, os::Poller::kRead, 0);
  probe_socket_ = os::datagram_socket();
  if (!probe_socket_) os::fail("creating a socket");
  if (size() > 2) patrol_at_ = os::now() + kBetweenPatrols;
}

// Some sandboxes give a socket's own process for its peer's, so the id must prove itself.
int LocalLinks::readable_process(int rank) const {
  const Peer& peer = peers_[indices_[rank]];
  const RankSegment::Standing& standing = peer.segment->standing();
  std::uint64_t found = ~standing.mark;
  os::read_process(peer.process, standing.mark_address,
                   std::as_writable_bytes(std::span(&found, 1)));
  return found == standing.mark ? peer.process : 0;
}

void LocalLinks::on_hello(int rank, const os::Fd& segment) {
  if (indices_[rank] < 0 || os::segment_size(segment) != RankSegment::size(size()))
    throw BadFrame();
  Peer& peer = peer_of(rank);
  if (peer.segment) throw BadFrame();
  peer.segment = std::make_unique<RankSegment>(
      segment, size(),
      [socket = wake_socket_, name = wake_name(peer.name)] { os::wake(*socket, name); });
  unread_.insert(indices_[rank]);
  // There was no flag to raise until now.
  if (!own().ring_to(indices_[rank]).is_empty())
    call_on(peer, RankSegment::kSentFrames, own_index());
  for (int index = 0; index < size(); ++index) {
    if (peers_[index].has_ended) call_on(peer, RankSegment::kHasEnded, index);
  }
}

// News of an end always wakes, since whoever raised that flag first may have frozen since.
void LocalLinks::call_on(const Peer& peer, RankSegment::Flag flag, int index) const {
  if (peer.segment && (peer.segment->raise(flag, index) || flag == RankSegment::kHasEnded)) {
    peer.segment->doorbell().wake_service();
  }
}

std::size_t LocalLinks::write(int rank, os::Bytes bytes) {
  const std::size_t taken = own().ring_to(indices_[rank]).write(bytes);
  if (taken) call_on(peer_of(rank), RankSegment::kSentFrames, own_index());
  return taken;
}

void LocalLinks::pass(int rank, const Frame& frame) {
  if (!has_unpassed(rank) && try_to_pass(peer_of(rank), frame)) return;
  unpassed_[rank].push_back(frame);
  if (retry_at_ == kNever) retry_at_ = os::now() + kRetryAfter, os::raise_event(*event_);
}

// Returns false if it is worth another try.
bool LocalLinks::try_to_pass(const Peer& peer, const Frame& frame) {
  const Route route{static_cast<std::uint64_t>(rank_), static_cast<std::uint64_t>(peer.rank)};
  std::string packet(reinterpret_cast<const char*>(&route), sizeof route);
  packet.append(reinterpret_cast<const char*>(frame.bytes().data()), frame.bytes().size());
  const tls::Signature signature = tls::sign(key_, std::as_bytes(std::span(packet)));
  os::Fd socket;
  try {
    spares_.lend_to([&] {
      socket = os::dial({listener_name(peer.name)}, os::SocketKind::kPacket);
      if (!socket) os::fail("passing shared memory");
    });
  } catch (const std::system_error& error) {
    if (error.code().value() == ECONNREFUSED) return true;
  }
  // Another user can take the name of a rank that has ended.
  if (socket && !os::may_be_same_user(socket)) return true;
  const bool has_left = socket && os::write(socket, std::as_bytes(std::span(packet)),
                                            std::as_bytes(std::span(signature)), frame.passed())
                                      .bytes;
  os::wake(*wake_socket_, wake_name(peer.name));  // or else to have it empty its queue
  return has_left;
}

void LocalLinks::receive() {
  if (!wake_socket_) return;
  os::clear_wakes(*wake_socket_);
  own().take(RankSegment::kHasEnded, [&](int index) { ending_.insert(index); });
  own().take(RankSegment::kSentFrames, [&](int index) { unread_.insert(index); });
  unread_.insert(ending_.begin(), ending_.end());
  bool has_all;
  do {
    // Whatever was passed before these frames were written is in the queue once they are read.
    const std::set<int> indices = std::exchange(unread_, {});
    for (const int index : indices) {
      Peer& peer = peers_[index];
      if (peer.segment && peer.segment->ring_to(own_index()).read(peer.input)) {
        peer.segment->doorbell().wake_service();
      }
    }
    has_all = take_passed();
    for (const int index : indices) {
      Peer& peer = peers_[index];
      std::deque<os::Fd> none;
      read_from(peer, [&] {
        take_frames(peer.input, [&](Fields fields) { owner_.on_frame(peer.rank, fields, none); });
      });
      if (peer.is_unreadable) peer.input.clear();
    }
  } while (!unread_.empty());
  if (has_all) {
    for (const int index : std::exchange(ending_, {})) end(peers_[index]);
  } else if (retry_at_ == kNever) {
    retry_at_ = os::now() + kRetryAfter, os::raise_event(*event_);
  }
}

template <class Read>
void LocalLinks::read_from(Peer& peer, Read read) try {
  if (!peer.is_unreadable) read();
} catch (const std::exception& error) {
  peer.is_unreadable = true;
  owner_.on_local_end(peer.rank, error.what());
}

// Returns false if some must wait for want of descriptors.
bool LocalLinks::take_passed() try {
  // Bounded by what a listening queue can hold, since strangers could keep coming.
  std::uint64_t tag;
  for (int most = 8192; most > 0 && (accepted_ || arrivals_->wait({&tag, 1}, 0)); --most) {
    spares_.lend_to([&] { take_one_passed(); });
  }
  return true;
} catch (const std::system_error&) {
  return false;
}

void LocalLinks::take_one_passed() {
  if (!accepted_) {
    os::Fd socket = os::accept(listener_);
    if (!socket) os::fail("receiving shared memory");
    if (!os::may_be_same_user(socket)) return;
    // A sender that has yet to write will dial again. Waiting for it would hold a descriptor.
    os::refuse_more(socket);
    accepted_ = std::move(socket);
  }
  std::byte buffer[256];
  std::deque<os::Fd> passed;
  const os::Bytes packet(buffer, os::read(accepted_, buffer, passed).bytes);
  const int process = os::process_of(std::exchange(accepted_, {}));

  Route route;
  if (packet.size() < sizeof route + sizeof(tls::Signature)) return;
  const os::Bytes body = packet.first(packet.size() - sizeof(tls::Signature));
  std::memcpy(&route, buffer, sizeof route);
  if (!tls::verify(key_, body, buffer + body.size()) || std::cmp_not_equal(route.to, rank_) ||
      route.from >= indices_.size() || indices_[route.from] < 0) {
    return;
  }
  Peer& peer = peer_of(route.from);
  if (!peer.segment) peer.process = process;
  std::string frame(reinterpret_cast<const char*>(buffer) + sizeof route,
                    body.size() - sizeof route);
  read_from(peer, [&] {
    take_frames(frame, [&](Fields fields) { owner_.on_frame(peer.rank, fields, passed); });
  });
}

int LocalLinks::next_living() const {
  int index = own_index();
  do index = (index + 1) % size();
  while (peers_[index].has_ended);
  return peers_[index].rank;
}

void LocalLinks::on_link_end(int rank, bool is_certain) {
  if (!is_certain) return void(patrol_at_ = 0);
  ending_.insert(indices_[rank]);
  receive();
}

// A rank goes on telling the others until one has told them all, since that one may freeze or die.
void LocalLinks::end(Peer& peer) {
  if (peer.rank == rank_ || std::exchange(peer.has_ended, true)) return;
  unpassed_.erase(peer.rank);
  const auto is_known = [&] { return peer.segment && peer.segment->standing().end_is_known; };
  for (int step = 1; step < size() && !is_known(); ++step) {
    const Peer& other = peers_[(own_index() + step) % size()];
    if (!other.has_ended) call_on(other, RankSegment::kHasEnded, indices_[peer.rank]);
  }
  if (peer.segment) peer.segment->standing().end_is_known = true;
  owner_.on_local_end(peer.rank, "");
}

void LocalLinks::patrol(Nanos now) {
  for (int step = 1; step < size(); ++step) {
    const int index = (own_index() + step) % size();
    const Peer& peer = peers_[index];
    if (peer.has_ended) continue;
    if (!os::is_bound(probe_socket_, wake_name(peer.name))) {
      ending_.insert(index);
    } else if (peer.segment &&
               std::abs(now - peer.segment->standing().patrolled_at) < kPatrolLasts) {
      break;
    }
  }
  own().standing().patrolled_at = now;
}

Nanos LocalLinks::tend(Nanos now) {
  if (patrol_at_ <= now) {
    patrol_at_ = now + kBetweenPatrols;
    patrol(now);
    receive();
  }
  if (retry_at_ <= now) {
    retry_at_ = kNever;
    for (auto& [rank, frames] : unpassed_) {
      while (!frames.empty() && try_to_pass(peer_of(rank), frames.front())) frames.pop_front();
    }
    std::erase_if(unpassed_, [](const auto& entry) { return entry.second.empty(); });
    if (!unpassed_.empty()) retry_at_ = now + kRetryAfter;
    receive();
  }
  return std::min(patrol_at_, retry_at_);
}

void LocalLinks::hang_up() {
  if (wake_socket_) poller_.forget(*wake_socket_);
  for (Peer& peer : peers_) {
    if (peer.rank != rank_) peer.segment.reset();
  }
  unpassed_.clear();
  arrivals_.reset(), wake_socket_.reset(), descriptor_.reset();
  probe_socket_ = {}, listener_ = {}, accepted_ = {};
}

}  // namespace coterie
