// How two ranks turn a proven TCP connection into an RDMA stream, if their devices reach each
// other.
//
// Each sends three reports, and waits for the other's before its next: its end of the RDMA stream,
// that it is connected, and that a write to the other was answered. Any report can give an obstacle
// instead. All are sent even so, which leaves both ends with the same outcome and the socket fit
// for TCP.
#pragma once

#include "transport/verbs/fabric.hpp"
#include "transport/verbs/rdma_stream.hpp"

namespace coterie::verbs {

class Upgrade {
 public:
  enum class State { kPending, kAgreed, kHungUp };

  Upgrade(const Fabric& fabric, int rank, int peer) : fabric_(fabric), rank_(rank), peer_(peer) {}

  // To be called at first, when the socket is readable, and every so often while `is_probing` the
  // way to the other device. It doesn't wait for either.
  State advance(const os::Fd& socket, Nanos now);
  bool is_probing() const { return probing_; }

  // Once agreed: why there is no RDMA stream, if there is none, and what to use.
  const std::string& obstacle() const { return obstacle_; }
  bool has_failed() const { return fabric_.required && lasting_; }
  std::unique_ptr<ByteStream> finish(os::Fd socket);

 private:
  enum Step { kEnd, kConnected, kAnswered, kSteps };
  struct Connecting;
  struct Report {
    RdmaStream::End end;
    std::uint64_t lasting;
    char obstacle[256];
  };

  bool work(Nanos now);
  void start_connecting(Nanos now);
  void start_trial(Nanos now);
  void obstruct(std::string obstacle, bool lasting);

  const Fabric& fabric_;
  const int rank_, peer_;
  std::unique_ptr<RdmaStream> stream_;
  std::shared_ptr<Connecting> connecting_;
  int sent_ = 0;
  std::array<Report, kSteps> theirs_{};
  std::size_t received_ = 0;  // bytes
  bool probing_ = false;
  Nanos deadline_ = 0;
  std::string obstacle_;
  bool lasting_ = false;  // whether a later connection would meet an obstacle too
};

// Writes from an RDMA stream to itself through the device. Throws Error.
void probe(Device& device, std::size_t ring);

}  // namespace coterie::verbs
