// One window's reads and writes to one rank, as RDMA requests.
//
// The adapter needs the local array registered too. One that lies in this rank's part of the window
// is already. Any other passes through a ring, until so much of it has moved that registering it,
// for this one submission, costs less than copying on.
#pragma once

#include <deque>

#include "rma/queue.hpp"
#include "transport/verbs/buffer.hpp"
#include "transport/verbs/fabric.hpp"

namespace coterie::verbs {

// This rank's part of a window.
struct LocalWindow {
  std::span<std::byte> memory;
  std::uint32_t local_key = 0;
  std::atomic<bool> registered = false;
};

class WindowQueue final : public rma::Queue {
 public:
  struct Target {
    std::uint64_t address;
    std::uint32_t key;
  };

  WindowQueue(os::Poller& poller, const Fabric& fabric, std::unique_ptr<QueuePair> pair,
              const LocalWindow& own, Target target);

  Limits limits() const override;
  bool carries(rma::Verb verb, std::size_t size) const override;
  std::shared_ptr<const void> pin(std::span<std::byte> array, bool written) override;
  std::size_t post(std::span<const rma::Request> chain) override;
  std::uint64_t poll() override;
  void arm(std::uint32_t bell) override { pair_->watch(poller_, ControlPlane::stream_tag(bell)); }

 private:
  struct Pin;
  // A request's bytes in the ring.
  struct Stage {
    std::uint64_t number, end;
    std::span<const std::byte> bytes;
    std::byte* destination;  // of a read
  };

  std::optional<std::uint32_t> key_of(const rma::Request& request);
  bool stage(const rma::Request& request, Work& work);
  void reap();
  void check() const;

  os::Poller& poller_;
  const std::shared_ptr<Device> device_;
  const LocalWindow& own_;
  const Target target_;
  const std::size_t ring_size_;
  // Made at the first use, since most pairs of a large window have none.
  mutable std::optional<Buffer> ring_;
  mutable bool asked_ = false;
  const std::unique_ptr<QueuePair> pair_;  // ends before the ring

  std::vector<Work> works_;  // made, and not yet taken by the queue pair
  std::deque<Stage> stages_;
  // Positions count all bytes ever put in the ring.
  std::uint64_t head_ = 0, tail_ = 0, signalled_head_ = 0;
  std::uint64_t done_ = 0;
};

}  // namespace coterie::verbs
