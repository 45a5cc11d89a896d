#include "transport/verbs/upgrade.hpp"

#include <algorithm>
#include <cstring>

namespace coterie::verbs {
namespace {

// For a first trial write, if TCP will do instead. A lost packet is sent again within this time.
constexpr Nanos kFirstTrial = 10 * kSecond;
constexpr const char* kUnanswered = "a trial RDMA write got no answer";

// Returns false while it is too early to tell.
bool is_answered(RdmaStream& stream, Nanos now, Nanos deadline) {
  if (stream.delivered()) return true;
  if (stream.fault()) throw Error(stream.fault()->text);
  if (now > deadline) throw Error(kUnanswered);
  return false;
}

}  // namespace

// Until it is done, the rest belongs to the thread that connects.
struct Upgrade::Connecting {
  std::atomic<bool> done = false;
  std::unique_ptr<RdmaStream> stream;
  std::exception_ptr error;
};

Upgrade::State Upgrade::advance(const os::Fd& socket, Nanos now) {
  // Never past the last report, behind which TCP data may follow.
  const auto unread = std::as_writable_bytes(std::span(theirs_)).subspan(received_);
  const os::Transfer transfer = unread.empty() ? os::Transfer() : os::read(socket, unread);
  if (transfer.ended) return State::kHungUp;
  received_ += transfer.bytes;
  const int heard = received_ / sizeof(Report);
  for (const Report& report : std::span(theirs_).first(heard)) {
    if (report.obstacle[0]) {
      obstruct({report.obstacle, strnlen(report.obstacle, sizeof report.obstacle)}, report.lasting);
    }
  }

  for (; sent_ < kSteps && sent_ <= heard; ++sent_) {
    try {
      probing_ = obstacle_.empty() && !work(now);
      if (probing_) return State::kPending;
    } catch (const std::exception& error) {
      // Memory or a thread may be free by the next time, and a route that once worked may be back.
      const bool has_no_route = sent_ != kEnd && dynamic_cast<const Error*>(&error);
      obstruct("on rank " + std::to_string(rank_) + ", " + error.what(),
               has_no_route && !fabric_.reach->of(peer_).proven);
      probing_ = false;
    }
    Report report{.end = stream_ ? stream_->end() : RdmaStream::End(), .lasting = lasting_};
    obstacle_.copy(report.obstacle, sizeof report.obstacle);
    // A new connection's buffer always has room for these few bytes.
    const os::Bytes bytes = std::as_bytes(std::span(&report, 1));
    if (os::write(socket, bytes).bytes != bytes.size()) return State::kHungUp;
  }
  return sent_ == kSteps && heard == kSteps ? State::kAgreed : State::kPending;
}

// Takes the step that the next report is about. Returns false if that takes more time.
bool Upgrade::work(Nanos now) {
  if (sent_ == kEnd) {
    const Reach::Peer known = fabric_.reach->of(peer_);
    if (known.barred) return obstruct(known.obstacle, true), true;
    stream_ = std::make_unique<RdmaStream>(*fabric_.device, fabric_.ring);
  } else if (sent_ == kConnected) {
    if (!probing_) start_connecting(now);
    if (!connecting_->done) return false;
    stream_ = std::move(connecting_->stream);
    if (connecting_->error) std::rethrow_exception(connecting_->error);
  } else {
    if (!probing_) start_trial(now);
    return is_answered(*stream_, now, deadline_);
  }
  return true;
}

// The caller is the service thread with the control plane's lock, and connecting blocks. Nobody
// waits for the thread: if the upgrade is dropped, it ends the stream after its current attempt.
void Upgrade::start_connecting(Nanos now) {
  deadline_ = now + fabric_.patience;
  connecting_ = std::make_shared<Connecting>();
  connecting_->stream = std::move(stream_);
  auto connect = [shared = connecting_, other = theirs_[kEnd].end, deadline = deadline_] {
    try {
      shared->stream->connect(other,
                              [&] { return shared.use_count() > 1 && os::now() < deadline; });
    } catch (const std::exception&) {
      shared->error = std::current_exception();
    }
    shared->done = true;
  };
  os::start_thread("coterie-connect", std::move(connect)).detach();
}

void Upgrade::start_trial(Nanos now) {
  const bool is_expected = fabric_.required || fabric_.reach->of(peer_).proven;
  deadline_ = std::clamp(deadline_, now + kLeastPatience, is_expected ? kNever : now + kFirstTrial);
  stream_->probe();
}

// Each end may meet an obstacle of its own, and both must come to the same outcome.
void Upgrade::obstruct(std::string obstacle, bool lasting) {
  if (obstacle_.empty() || lasting > lasting_) obstacle_ = std::move(obstacle), lasting_ = lasting;
}

std::unique_ptr<ByteStream> Upgrade::finish(os::Fd socket) {
  if (!obstacle_.empty()) {
    fabric_.reach->obstruct(peer_, obstacle_, lasting_);
    return std::make_unique<SocketStream>(std::move(socket));
  }
  fabric_.reach->prove(peer_);
  stream_->keep(std::move(socket));
  return std::move(stream_);
}

void probe(Device& device, std::size_t ring) {
  RdmaStream stream(device, ring);
  Nanos deadline = os::now() + kLeastPatience;
  stream.connect(stream.end(), [&] { return os::now() < deadline; });
  stream.probe();
  deadline = os::now() + kLeastPatience;
  while (!is_answered(stream, os::now(), deadline)) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace coterie::verbs
