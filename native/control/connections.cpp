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
// Whatever lacks a descriptor tries again well within this time, so then nothing lacks one.
constexpr Nanos kShortageLasts = 500 * kMillisecond;

std::string words_for(int error) { return std::generic_category().message(error); }

os::SharedFd try_to_make_spare() {
  try {
    return os::make_event();
  } catch (const std::system_error&) {
    return nullptr;
  }
}

}  // namespace

Connections::Connections(Owner& owner, os::Poller& poller, int rank, const tls::Key& key,
                         std::vector<os::Address> addresses, std::vector<os::Fd> listeners,
                         verbs::Fabric fabric)
    : owner_(owner),
      poller_(poller),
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

void Connections::note_shortage() {
  if (std::exchange(short_until_, os::now() + kShortageLasts)) return;
  owner_.on_shortage();
  owner_.on_chore();
}

void Connections::with_spare_descriptor(const std::function<void()>& take) {
  if (std::exchange(spare_, nullptr)) owner_.on_chore();
  try {
    take();
  } catch (const std::system_error& error) {
    if (os::is_shortage(error.code().value())) note_shortage();
    throw;
  }
}

void Connections::send(int rank, const Frame& frame, bool may_wait) {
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

void Connections::flush(int rank) {
  Peer& peer = peers_[rank];
  const auto link = connections_.find(peer.writing);
  if (link == connections_.end()) return;
  while (!peer.unsent.empty()) {
    const Frame& frame = peer.unsent.front();
    const os::Fd& socket = link->second.socket;
    const os::Bytes rest = frame.bytes().subspan(peer.sent);
    const auto passed = peer.sent == 0 ? frame.passed() : std::span<const os::SharedFd>();
    const os::Transfer transfer = link->second.session ? link->second.session->write(socket, rest)
                                                       : os::write(socket, rest, {}, passed);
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
  std::erase_if(postponed_, [&](const auto& link) {
    const auto [tag, until] = link;
    if (until <= now) poller_.watch(connections_.at(tag).socket, os::Poller::kRead, tag);
    return until <= now;
  });
  // Before dialing, since a link would keep the descriptor for good.
  if (!spare_) spare_ = try_to_make_spare();
  if (short_until_ && short_until_ <= now) short_until_ = 0, owner_.on_shortage();
  for (const Dial& dial : std::exchange(dials_, {})) {
    dial.not_before <= now ? start(dial, now) : dials_.push_back(dial);
  }
  if (gathers_until_ <= now) send_gathered();
  if (std::exchange(congested_, false)) {
    for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
      if (!has_unsent(peer)) continue;
      congested_ = true;  // first, so that a flush that falls short doesn't announce a new chore
      flush(peer);
    }
  }
  for (const std::uint64_t tag : std::exchange(probing_, {})) upgrade(tag, connections_.at(tag));
  if (!probing_.empty()) return now + kMillisecond;
  if (gathers_until_) return gathers_until_;
  if (congested_ || short_until_ || deaf_until_ || !postponed_.empty() || !dials_.empty())
    return now + kRetryAfter;
  return strangers_.empty() && spare_ ? kNever : now + kSecond;
}

void Connections::accept(const os::Fd& listener) {
  os::Fd socket = os::accept(listener);
  if (!socket) {
    // The connection stays in the queue, and would wake the poller over and over.
    if (!os::is_shortage(errno)) return;
    deaf_until_ = os::now() + kRetryAfter;
    listen(false);
    return note_shortage();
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
  if (os::is_shortage(error)) note_shortage();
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
  flush(connection.peer);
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
  os::Transfer transfer;
  const auto read = [&] {
    transfer = session ? session->read(connection.socket, buffer)
                       : os::read(connection.socket, buffer, connection.passed);
  };
  try {
    read();
  } catch (const std::system_error&) {
    try {
      with_spare_descriptor(read);
    } catch (const std::system_error&) {
      // The frame stays in the socket, and would wake the poller over and over.
      poller_.forget(connection.socket);
      postponed_.emplace(tag, os::now() + kRetryAfter);
      return false;
    }
  }
  connection.input.append(reinterpret_cast<const char*>(buffer), transfer.bytes);
  std::string trouble;
  try {
    std::string_view rest = connection.input;
    for (Frame::Length length; rest.size() >= sizeof length;) {
      std::memcpy(&length, rest.data(), sizeof length);
      if (length > Frame::kLongest) throw BadFrame();
      if (rest.size() < sizeof length + length) break;
      owner_.on_frame(connection.peer, Fields(rest.substr(sizeof length, length)),
                      connection.passed);
      rest.remove_prefix(sizeof length + length);
    }
    connection.input.erase(0, connection.input.size() - rest.size());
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
    owner_.on_ending(rank, trouble.empty() ? Ending::kHungUp : Ending::kUnreachable, trouble);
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
  postponed_.erase(tag);
}

}  // namespace coterie
