// What a transport must offer for windows. The rules for using it are in flow_control.hpp.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "control/control_plane.hpp"
#include "kernels/loops.hpp"

namespace coterie::rma {

enum class Verb : std::uint8_t { kWrite, kRead, kAccumulate, kFetchAdd, kCompareSwap, kNotify };

// One piece of a transfer. It lies within the window, and only a notification is empty.
struct Request {
  Verb verb;
  Op op;  // of an accumulate
  bool signalled;
  Type type;  // of an accumulate or an atomic
  std::uint32_t size;
  std::uint64_t offset;  // bytes into the target's window, or a notification's tag
  // An atomic has three elements here: its result, its operand, and the value that it expects.
  std::byte* local;
  const void* pin;       // what Queue::pin gave for the array that `local` is in
  std::uint64_t number;  // counts the queue's requests, from 1
};

// The queue can do no more. Other exceptions break it too, and blame this rank.
struct QueueError : std::runtime_error {
  enum class Kind {
    kRevoked,      // the target has closed the window
    kUnreachable,  // it doesn't answer
    kBroken,       // anything else, such as an overrun
  };
  QueueError(Kind how, const std::string& why) : std::runtime_error(why), kind(how) {}
  const Kind kind;
};

// Carries one window's requests to one target. One thread at a time uses it, and nothing blocks.
// Once it is destroyed it touches no local memory, whatever was under way.
class Queue {
 public:
  // The real sizes. A request holds its slot until it, or a later one, has been polled.
  struct Limits {
    std::size_t slots, completions, largest;
  };

  virtual ~Queue() = default;
  virtual Limits limits() const = 0;
  // What it doesn't carry goes by channel, for the target's service thread to do.
  virtual bool carries(Verb verb, std::size_t /*size*/) const {
    return verb == Verb::kWrite || verb == Verb::kRead;
  }
  // Makes a local array fit for requests for as long as the result lives. That is one submission,
  // and never longer than the array. It may outlive the queue.
  virtual std::shared_ptr<const void> pin(std::span<std::byte>, bool /*written*/) { return {}; }
  // Returns how many it took, from the first on. The others are offered again.
  virtual std::size_t post(std::span<const Request> chain) = 0;
  // Does one request from start to end, while no other is outstanding. If it can't, it returns
  // false, and posting the request then applies it for the first time or fails.
  virtual bool apply(const Request&) { return false; }
  // The number of the latest signalled request that is done, as are all before it. At first 0.
  virtual std::uint64_t poll() = 0;
  // Arranges for this rank's doorbell to ring with `bell` at the next completion. A poll follows.
  virtual void arm(std::uint32_t /*bell*/) {}
};

// This rank's part of a window, as one transport shows it to the other ranks. Once it is destroyed
// no write of theirs lands, and no read counts. Its queues are destroyed first.
class Exposure {
 public:
  virtual ~Exposure() = default;
  // Called just before that. Returns false if a frozen rank can't be kept from writing after all.
  virtual bool seal() { return true; }
  // What `rank` needs to reach this memory, or nothing if it is not to. Asked once for each.
  virtual std::string key_for(int rank) = 0;
  // With the key that `rank` made for this one, which may be empty. Null leaves it to the channels.
  // No rank posts before all have connected.
  virtual std::unique_ptr<Queue> connect(int rank, const std::string& key) = 0;
  // After that: whether `rank` must drop the queue that it made from this one's key.
  virtual bool refuses(int /*rank*/) { return false; }
};

// A static one of these offers a transport to every new window. Ranks are numbered as in the world,
// and the control plane's lock is not held in any call.
struct Transport {
  // `depth` is the size wished for the queues. Null if the transport has no part in this world.
  using Expose = std::unique_ptr<Exposure> (*)(ControlPlane&, std::span<std::byte> memory,
                                               std::size_t depth);

  Transport(const char* called, Expose how) : name(called), expose(how) { all().push_back(this); }
  static std::vector<const Transport*>& all() {
    static std::vector<const Transport*> transports;
    return transports;
  }

  const char* const name;
  const Expose expose;
};

}  // namespace coterie::rma
