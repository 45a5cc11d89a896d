// The device, as the queue pairs that it makes see it.
#pragma once

#include "transport/verbs/ibv/library.hpp"

namespace coterie::verbs {

// The first fatal event for something. It is the user context of each queue and queue pair.
class Alarm {
 public:
  void raise(ibv_event_type event) {
    int none = -1;
    event_.compare_exchange_strong(none, event, std::memory_order_relaxed);
  }
  std::optional<ibv_event_type> event() const {
    const int event = event_.load(std::memory_order_relaxed);
    return event < 0 ? std::nullopt : std::optional(static_cast<ibv_event_type>(event));
  }

 private:
  std::atomic<int> event_ = -1;
};

class Port final : public Device, public std::enable_shared_from_this<Port> {
 public:
  Port(const std::string& name, int port, int gid);

  std::unique_ptr<Region> enroll(std::span<const std::byte> memory, Access access) override;
  std::unique_ptr<QueuePair> make_queue_pair(std::size_t requests, std::size_t arrivals) override;
  bool survives_fork() const override { return survives_fork_; }
  const os::Fd& events() const override { return events_.fd(); }
  void read_events() override;

 private:
  friend class Connection;

  const std::uint8_t number_, gid_index_;
  Owned<ibv_context> context_;
  os::BorrowedFd commands_, events_;
  Owned<ibv_pd> domain_;
  ibv_device_attr device_{};
  ibv_port_attr port_{};
  ibv_gid gid_{};
  bool survives_fork_ = false;
  Alarm alarm_;
};

}  // namespace coterie::verbs
