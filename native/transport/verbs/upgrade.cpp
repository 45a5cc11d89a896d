#include "transport/verbs/upgrade.hpp"

#include <cstring>

namespace coterie::verbs {
namespace {

// Long enough for a lost packet to be sent again.
constexpr Nanos kPatience = 2500 * kMillisecond;
constexpr const char* kUnanswered = "a trial RDMA write got no answer";

// Returns false while it is too early to tell.
bool is_answered(RdmaStream& stream, Nanos now, Nanos deadline) {
  if (stream.delivered()) return true;
  if (stream.fault()) throw Error(stream.fault()->text);
  if (now > deadline) throw Error(kUnanswered);
  return false;
}

}  // namespace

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
      if (obstacle_.empty() && !work(now)) return State::kPending;
    } catch (const std::exception& error) {
      // Memory may be free by the next time, but a route will not have appeared.
      obstruct("on rank " + std::to_string(rank_) + ", " + error.what(), sent_ != kEnd);
    }
    probe_deadline_ = 0;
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
    stream_->connect(theirs_[kEnd].end);
  } else {
    if (!is_probing()) stream_->probe(), probe_deadline_ = os::now() + kPatience;
    return is_answered(*stream_, now, probe_deadline_);
  }
  return true;
}

void Upgrade::obstruct(std::string obstacle, bool lasting) {
  if (obstacle_.empty()) obstacle_ = std::move(obstacle), lasting_ = lasting;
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
  stream.connect(stream.end());
  stream.probe();
  const Nanos deadline = os::now() + kPatience;
  while (!is_answered(stream, os::now(), deadline)) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace coterie::verbs
