#include "control/connections.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace coterie {
namespace {

// A member that is dropped by either limit dials again.
constexpr std::size_t kMostStrangers = 128;
constexpr Nanos kStrangerPatience = 10 * kSecond;
constexpr int kMostAttempts = 20;
constexpr Nanos kRetryAfter = 10 * kMillisecond;
// A write, and the wake of the peer's thread, would cost more than all else in closing a group.
constexpr Nanos kGathering = 4 * kMillisecond;
constexpr int kLeastBurst = 64;

std::string words_for(int error) { return std::generic_category().message(error); }

}  // namespace

Connections::Connections(Owner& owner, os::Poller& poller, SpareDescriptors& spares,
                         LocalLinks& local_links, int rank, const tls::Key& key,
                         std::vector<os::Address> addresses, std::vector<os::Fd> listeners,
                         verbs::Fabric fabric)
    : owner_(owner),
      poller_(poller),
      spares_(spares),
      local_links_(local_links),
      rank_(rank),
      key_(key),
      fabric_(std::move(fabric)),
      peers_(addresses.size()),
      listeners_(std::move(listeners)),
      next_tag_(kFirstTag + listeners_.size()) {
  for (std::size_t i = 0; i < peers_.size(); ++i) peers_[i].address = std::move(addresses[i]);
  listen(true);
  if (fabric_.device) poller_.watch(fabric_.device->events(), os::Poller::kRead, kDeviceTag);
}

void Connections::listen(bool listening) {
  for (std::size_t i = 0; i < listeners_.size(); ++i) {
    poller_.watch(listeners_[i], listening ? unsigned{os::Poller::kRead} : 0, kFirstTag + i);
  }
}

void Connections::send(int rank, const Frame& frame, bool may_wait) {
  if (!frame.passed().empty()) return local_links_.pass(rank, frame);
  Peer& peer = peers_[rank];
  if (may_wait) {
    const Nanos now = os::now();
    const bool follows = now - std::exchange(peer.burst_at, now) < kGathering;
    if ((peer.burst = follows ? std::min(peer.burst + 1, kLeastBurst) : 0) == kLeastBurst) {
      peer.unsent.empty() ? peer.unsent.push_back(frame) : peer.unsent.back().join(frame);
      if (!gathers_until_) gathers_until_ = now + kGathering, owner_.on_chore();
      return;
    }
  }
  peer.unsent.push_back(frame);
  flush(rank);
}

void Connections::send_gathered() {
  if (!std::exchange(gathers_until_, 0)) return;
  for (std::size_t peer = 0; peer < peers_.size(); ++peer) flush(peer);
}

void Connections::link(int peer) {
  if (is_linked(peer)) return;
  ++peers_[peer].links;
  dial_stream(peer, kControl);
}

os::Transfer Connections::write(int rank, os::Bytes bytes) {
  if (peers_[rank].address.is_unix()) return {local_links_.write(rank, bytes)};
  const Connection& link = connections_.at(peers_[rank].writing);
  return link.session ? link.session->write(link.socket, bytes) : os::write(link.socket, bytes);
}

void Connections::flush(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.address.is_unix() && !connections_.contains(peer.writing)) return;
  while (!peer.unsent.empty()) {
    const Frame& frame = peer.unsent.front();
    const os::Transfer transfer = write(rank, frame.bytes().subspan(peer.sent));
    if (transfer.ended) return give_up(rank);  // the reading side will learn why
    if ((peer.sent += transfer.bytes) < frame.bytes().size()) {
      if (!std::exchange(congested_, true)) owner_.on_chore();
      return;
    }
    peer.unsent.pop_front();
    peer.sent = 0;
  }
}

void Connections::on_ready(std::uint64_t tag) {
  if (tag - kFirstTag < listeners_.size()) return accept(listeners_[tag - kFirstTag]);
  if (tag == LocalLinks::kTag) return local_links_.receive();
  if (tag == kDeviceTag) return fabric_.device->read_events();
  const auto found = connections_.find(tag);
  if (found == connections_.end()) return;
  Connection& connection = found->second;
  if (connection.upgrade) return upgrade(tag, connection);
  if (connection.answer) {
    if (connection.answer->send(*connection.session, connection.socket)) drop(tag);
    return;
  }
  if (connection.peer < 0) return shake_hands(tag, connection);
  while (read_frames(tag, connection)) {
  }
}

Nanos Connections::tend(Nanos now) {
  while (!strangers_.empty() &&
         connections_.at(strangers_.front()).accepted + kStrangerPatience <= now) {
    drop(strangers_.front());
  }
  if (deaf_until_ && deaf_until_ <= now) deaf_until_ = 0, listen(true);
  for (const Dial& dial : std::exchange(dials_, {})) {
    dial.not_before <= now ? start(dial, now) : dials_.push_back(dial);
  }
  if (gathers_until_ <= now) send_gathered();
  if (std::exchange(congested_, false)) {
    for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
      if (peers_[peer].unsent.empty()) continue;
      congested_ = true;  // first, so that a flush that falls short doesn't announce a new chore
      flush(peer);
    }
  }
  for (const std::uint64_t tag : std::exchange(probing_, {})) upgrade(tag, connections_.at(tag));
  if (!probing_.empty()) return now + kMillisecond;
  if (gathers_until_) return gathers_until_;
  if (congested_ || deaf_until_ || !dials_.empty()) return now + kRetryAfter;
  return strangers_.empty() ? kNever : now + kSecond;
}

void Connections::accept(const os::Fd& listener) {
  os::Fd socket = os::accept(listener);
  if (!socket) {
    // The connection stays in the queue, and would wake the poller over and over.
    if (!os::is_shortage(errno)) return;
    deaf_until_ = os::now() + kRetryAfter;
    listen(false);
    return spares_.note_shortage();
  }
  if (!os::may_be_same_user(socket)) return;
  if (strangers_.size() >= kMostStrangers + peers_.size()) drop(strangers_.front());
  auto session = std::make_unique<tls::Session>(
      [this, is_unix = os::is_unix(socket)](std::string_view identity) {
        return key_for(identity, is_unix);
      });
  strangers_.push_back(add({std::move(socket), std::move(session), std::nullopt, os::now()}));
}

const tls::Key* Connections::key_for(std::string_view identity, bool is_unix) const {
  if (identity == StatusServer::kIdentity) {
    return status_server ? &status_server->key_for(is_unix) : nullptr;
  }
  Purpose purpose;
  if (identity.size() != sizeof purpose) return nullptr;
  std::memcpy(&purpose, identity.data(), sizeof purpose);
  return purpose.from < peers_.size() && std::cmp_equal(purpose.to, rank_) ? &key_ : nullptr;
}

void Connections::start(Dial dial, Nanos now) {
  os::Fd socket = os::dial(peers_[dial.peer].address);
  if (!socket) return retry(dial, errno, now);
  if (dial.channel == kControl) os::keep_watch(socket);
  const Purpose purpose{static_cast<std::uint64_t>(rank_), static_cast<std::uint64_t>(dial.peer),
                        dial.channel};
  const std::string identity(reinterpret_cast<const char*>(&purpose), sizeof purpose);
  const std::uint64_t tag =
      add({std::move(socket), std::make_unique<tls::Session>(key_, identity), dial});
  shake_hands(tag, connections_.at(tag));
}

std::string Connections::name_of_link(int peer) const {
  return "the link between rank " + std::to_string(rank_) + " and rank " + std::to_string(peer) +
         " at " + peers_[peer].address.host;
}

void Connections::retry(Dial dial, int error, Nanos now) {
  // Neither a shortage here nor a full queue there says anything about that rank's health.
  if (os::is_shortage(error)) spares_.note_shortage();
  const bool waits = os::is_shortage(error) || error == EAGAIN;
  // A hang-up in the handshake: the rank may only be short of room for strangers.
  const bool passing = error == 0 || error == ECONNRESET || error == EPIPE;
  if (waits || (passing && ++dial.attempts < kMostAttempts)) {
    dial.not_before = now + kRetryAfter;
    return dials_.push_back(dial);
  }
  Peer& peer = peers_[dial.peer];
  if (dial.channel == kControl) --peer.links;
  if (passing || error == ECONNREFUSED) {
    // A link that is still open will end by itself, after its last frames.
    if (!is_open(dial.peer)) owner_.on_ending(dial.peer, Ending::kRefused, "");
  } else if (dial.channel != kControl || !is_open(dial.peer)) {
    owner_.on_ending(dial.peer, Ending::kUnreachable, words_for(error));
  }
}

void Connections::shake_hands(std::uint64_t tag, Connection& connection) {
  using State = tls::Session::State;
  tls::Session& session = *connection.session;
  const State state = session.shake_hands(connection.socket);
  if (state == State::kDenied || state == State::kFailed) {
    if (connection.dial) retry(*connection.dial, session.error(), os::now());
    return drop(tag);
  }
  const bool is_inquiry = state == State::kOpen && session.identity() == StatusServer::kIdentity;
  const bool writes = is_inquiry || session.has_unsent();
  poller_.watch(connection.socket, writes ? os::Poller::kWrite : os::Poller::kRead, tag);
  if (is_inquiry) connection.answer.emplace(*status_server, connection.socket);
  if (is_inquiry || state == State::kPending) return;

  Purpose purpose;
  std::memcpy(&purpose, session.identity().data(), sizeof purpose);
  connection.peer = connection.dial ? purpose.to : purpose.from;
  connection.channel = purpose.channel;
  std::erase(strangers_, tag);
  const os::Address& address = peers_[connection.peer].address;
  if (os::is_unix(connection.socket) || (purpose.channel != kControl && address.is_trusted)) {
    connection.session.reset();
  }
  if (purpose.channel != kControl) {
    if (connection.session || !fabric_.is_offered(connection.peer))
      return hand_over(tag, connection);
    connection.upgrade = std::make_unique<verbs::Upgrade>(fabric_, rank_, connection.peer);
    return upgrade(tag, connection);
  }
  Peer& peer = peers_[connection.peer];
  if (!connection.dial) ++peer.links, os::keep_watch(connection.socket);
  ++peer.proven;
  if (!peer.writing) peer.writing = tag;
  peer.knows_of_link |= !connection.dial || address.is_unix();
  flush(connection.peer);
  if (!connection.dial && !address.is_unix()) owner_.on_accepted(connection.peer);
}

void Connections::upgrade(std::uint64_t tag, Connection& connection) {
  using State = verbs::Upgrade::State;
  const State state = connection.upgrade->advance(connection.socket, os::now());
  if (state == State::kHungUp) return drop(tag);  // the control link will learn why
  if (state == State::kPending) {
    if (connection.upgrade->is_probing()) probing_.insert(tag);
  } else if (connection.upgrade->has_failed()) {
    report_trouble(connection.peer, "no RDMA connection: " + connection.upgrade->obstacle());
    drop(tag);
  } else {
    hand_over(tag, connection);
  }
}

void Connections::hand_over(std::uint64_t tag, Connection& connection) {
  poller_.forget(connection.socket);
  os::Fd socket = std::move(connection.socket);
  std::unique_ptr<ByteStream> stream;
  if (connection.session) {
    stream = std::make_unique<tls::Stream>(std::move(socket), std::move(connection.session),
                                           name_of_link(connection.peer));
  } else if (connection.upgrade) {
    stream = connection.upgrade->finish(std::move(socket));
  } else {
    stream = std::make_unique<SocketStream>(std::move(socket));
  }
  owner_.on_stream(connection.peer, connection.channel, std::move(stream));
  drop(tag);
}

// Returns whether more may wait that the socket doesn't show.
bool Connections::read_frames(std::uint64_t tag, Connection& connection) {
  tls::Session* const session = connection.session.get();
  std::byte buffer[16384];
  const os::Transfer transfer =
      session ? session->read(connection.socket, buffer) : os::read(connection.socket, buffer);
  connection.input.append(reinterpret_cast<const char*>(buffer), transfer.bytes);
  peers_[connection.peer].knows_of_link |= transfer.bytes > 0;
  std::string trouble;
  try {
    std::deque<os::Fd> none;
    take_frames(connection.input,
                [&](Fields fields) { owner_.on_frame(connection.peer, fields, none); });
    if (!transfer.ended)
      return session && (transfer.bytes == sizeof buffer || !session->refusal().empty());
    if (transfer.error && transfer.error != ECONNRESET) trouble = words_for(transfer.error);
    if (session && !session->refusal().empty()) {
      trouble = tls::tampering(name_of_link(connection.peer), *session);
    }
  } catch (const std::exception& error) {
    trouble = error.what();
  }
  const int rank = connection.peer;
  drop(tag);
  --peers_[rank].links;
  if (--peers_[rank].proven == 0 || !trouble.empty()) {
    // A rank that left as the link was opening could not say goodbye on it.
    const Ending plain = peers_[rank].knows_of_link ? Ending::kHungUp : Ending::kRefused;
    owner_.on_ending(rank, trouble.empty() ? plain : Ending::kUnreachable, trouble);
  }
  return false;
}

std::uint64_t Connections::add(Connection connection) {
  const std::uint64_t tag = next_tag_++;
  poller_.watch(connection.socket, os::Poller::kRead, tag);
  connections_.emplace(tag, std::move(connection));
  return tag;
}

void Connections::drop(std::uint64_t tag) {
  const auto entry = connections_.extract(tag);
  // A child between vfork and exec may hold the socket too, and then closing doesn't end the watch.
  if (entry.mapped().socket) poller_.forget(entry.mapped().socket);
  std::erase(strangers_, tag);
  probing_.erase(tag);
}

}  // namespace coterie
