// A rank's use of RDMA in one world.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "os/os.hpp"

namespace coterie::verbs {

class Device;

// How long connecting may take. The least is for a caller that can't be interrupted meanwhile, and
// the most is what NCCL's 34 retries add up to.
constexpr Nanos kLeastPatience = 2500 * kMillisecond, kMostPatience = 60 * kSecond;

// What has come of trying RDMA with each rank. Any thread may use it, and it outlives the world.
class Reach {
 public:
  struct Peer {
    bool offered = false;  // both ends have a device that passed its probe
    bool proven = false;   // some connection has passed its own
    bool barred = false;   // the devices can't reach each other, so trying again only costs time
    std::string obstacle;  // why the latest connection that doesn't use RDMA doesn't
  };

  explicit Reach(const std::vector<bool>& offered) {
    for (const bool each : offered) peers_.push_back({each});
  }
  Peer of(int rank) const {
    std::lock_guard lock(mutex_);
    return peers_.at(rank);
  }
  void prove(int rank) {
    std::lock_guard lock(mutex_);
    peers_[rank].proven = true;
  }
  void obstruct(int rank, std::string obstacle, bool for_good) {
    std::lock_guard lock(mutex_);
    peers_[rank].obstacle = std::move(obstacle);
    peers_[rank].barred |= for_good;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
};

struct Fabric {
  std::shared_ptr<Device> device;  // null if this rank uses no RDMA
  std::shared_ptr<Reach> reach;
  std::size_t ring = 0;   // the bytes of an RDMA stream's buffer in each direction, a power of two
  bool required = false;  // whether it is an error if two ranks' devices don't reach each other
  Nanos patience = kLeastPatience;

  bool is_offered(int rank) const { return device && reach->of(rank).offered; }
};

}  // namespace coterie::verbs
