// A window's array, registered for other ranks' adapters until the window closes.
//
// Two ranks have a queue pair for each direction, so that one may end its requests at any time and
// go on serving the other's. Whatever can't be set up here is left to the channels.
#include <cstring>
#include <map>
#include <set>

#include "rma/verbs/window_queue.hpp"

namespace coterie::verbs {
namespace {

struct Key {
  Address asking, serving;
  WindowQueue::Target target;
  std::uint32_t registered;
};

class WindowExposure final : public rma::Exposure {
 public:
  WindowExposure(ControlPlane& control, Fabric fabric, std::span<std::byte> memory,
                 std::size_t depth)
      : control_(control), fabric_(std::move(fabric)), depth_(depth), own_{memory} {
    if (memory.empty()) return;
    const bool shared =
        Arena::get().lease(memory.data(), memory.size(), this, [this] { revoke(); }).has_value();
    if (!shared && !fabric_.device->survives_fork()) return;
    std::lock_guard lock(mutex_);
    try {
      if (!revoked_) region_ = fabric_.device->enroll(memory, Access::kRemote);
    } catch (const std::exception&) {
      // Over the limit on locked memory, or in a file that can't be pinned.
    }
    if (region_) own_.local_key = region_->local_key, own_.registered = true;
  }

  ~WindowExposure() override {
    Arena::get().end_lease(this);
    revoke();
  }

  std::string key_for(int rank) override {
    if (!fabric_.is_offered(rank) || fabric_.reach->of(rank).barred) return {};
    std::lock_guard lock(mutex_);
    Key key{};
    try {
      key.asking = (asking_[rank] = fabric_.device->make_queue_pair(depth_, 0))->address();
      if (region_) {
        key.serving = (serving_[rank] = fabric_.device->make_queue_pair(0, 0))->address();
        key.target = {reinterpret_cast<std::uintptr_t>(own_.memory.data()), region_->remote_key};
        key.registered = true;
      }
    } catch (const Error&) {
      asking_.erase(rank);
      return {};
    }
    return {reinterpret_cast<const char*>(&key), sizeof key};
  }

  std::unique_ptr<rma::Queue> connect(int rank, const std::string& text) override {
    std::lock_guard lock(mutex_);
    auto asking = asking_.extract(rank);
    Key key;
    if (!asking || text.size() != sizeof key) return nullptr;
    std::memcpy(&key, text.data(), sizeof key);
    // The keys came by a channel, whose connection has shown whether the devices reach each other.
    const Reach::Peer known = fabric_.reach->of(rank);
    const bool reached = known.proven && !known.barred;
    if (serving_.contains(rank) && !(reached && try_to_connect(*serving_[rank], key.asking))) {
      serving_.erase(rank), refused_.insert(rank);
    }
    if (!reached || !key.registered || !try_to_connect(*asking.mapped(), key.serving))
      return nullptr;
    return std::make_unique<WindowQueue>(control_.poller(), fabric_, std::move(asking.mapped()),
                                         own_, key.target);
  }

  bool refuses(int rank) override { return refused_.contains(rank); }

 private:
  // All ranks share one patience, which runs from the first attempt that times out.
  bool try_to_connect(QueuePair& pair, const Address& other) {
    if (has_given_up_) return false;
    try {
      pair.connect(other, [this] {
        deadline_ = std::min(deadline_, os::now() + kLeastPatience);
        has_given_up_ = os::now() >= deadline_;
        return !has_given_up_;
      });
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  // Also before the array's pages are swapped for others. The queue pairs end too, since the
  // adapter may give the key to the next registration.
  void revoke() {
    std::lock_guard lock(mutex_);
    revoked_ = true;
    own_.registered = false;
    serving_.clear();
    region_.reset();
  }

  ControlPlane& control_;
  const Fabric fabric_;
  const std::size_t depth_;
  LocalWindow own_;
  Nanos deadline_ = kNever;
  bool has_given_up_ = false;
  std::set<int> refused_;

  std::mutex mutex_;
  bool revoked_ = false;
  std::unique_ptr<Region> region_;
  std::map<int, std::unique_ptr<QueuePair>> asking_, serving_;
};

std::unique_ptr<rma::Exposure> expose(ControlPlane& control, std::span<std::byte> memory,
                                      std::size_t depth) {
  std::unique_lock lock(control.mutex);
  Fabric fabric = control.connections().fabric();
  lock.unlock();
  if (!fabric.device) return nullptr;
  return std::make_unique<WindowExposure>(control, std::move(fabric), memory, depth);
}

const rma::Transport transport{"verbs", expose};

}  // namespace
}  // namespace coterie::verbs
