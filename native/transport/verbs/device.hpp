// The little of verbs that Coterie uses. Only ibv/ includes libibverbs' headers, and a build
// without them has absent.cpp in its place.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "os/os.hpp"

namespace coterie::verbs {

// Says what couldn't be done, and why.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Registered memory. Nothing caches one, so none outlives what its maker knows to be there.
struct Region {
  virtual ~Region() = default;
  std::uint32_t local_key = 0, remote_key = 0;
};
enum class Access { kSource, kSink, kRemote };

// What the other end of a connection must know of a queue pair. It travels as it is.
struct Address {
  std::array<std::uint8_t, 16> gid;
  std::uint32_t number, first_packet;
  std::uint16_t lid;
  std::uint8_t ethernet, mtu;
  std::uint32_t reads;  // that it can serve at once
};

struct Work {
  enum class Kind : std::uint8_t { kWrite, kWriteWithWord, kRead };

  Kind kind;
  bool signalled;
  std::uint64_t id;
  std::span<const std::byte> local;
  std::uint32_t local_key;
  std::uint64_t remote;
  std::uint32_t remote_key;
  std::uint32_t word = 0;
};

// A signalled request of this end is done, or a write with a word has come from the other.
struct Completion {
  bool arrival;
  std::uint64_t value;  // the id, or the word
};

struct Fault {
  enum class Kind { kSilence, kRefusal, kOther };
  Kind kind;
  std::string text;
};

// Asked after each attempt to connect that has timed out.
using KeepTrying = std::function<bool()>;

// A reliable connection with a completion queue of its own, which has room for a completion of
// every request, as a failure makes one for each. One thread at a time uses it. Once it is
// destroyed, nothing more is read or written through it.
class QueuePair {
 public:
  struct Limits {
    std::size_t requests, completions, largest;
  };

  virtual ~QueuePair() = default;
  virtual Limits limits() const = 0;
  virtual Address address() const = 0;
  // Comes before all that follows. It blocks: on RoCE the kernel looks up the other port's hardware
  // address, and waits up to a second for it in each attempt. Throws Error.
  virtual void connect(const Address& other, const KeepTrying& keep_trying) = 0;

  // Returns how many it took, which is fewer if the send queue is full or there is a fault.
  virtual std::size_t post(std::span<const Work> chain) = 0;
  // Makes room for `count` more words to arrive.
  virtual void expect(std::size_t count) = 0;
  // Fills `out` with what has succeeded, and returns how many.
  virtual std::size_t poll(std::span<Completion> out) = 0;
  // What has broken it for good, as far as `post` and `poll` have seen.
  virtual const std::optional<Fault>& fault() const = 0;
  // Has `poller` give `tag` at the next completion. One that is there already doesn't count.
  virtual void watch(os::Poller& poller, std::uint64_t tag) = 0;
};

// One port of an adapter, with the address that it is used under. Any thread may use it, and it
// lives as long as anything that it made. Making things throws Error.
class Device {
 public:
  virtual ~Device() = default;
  virtual std::unique_ptr<Region> enroll(std::span<const std::byte> memory, Access access) = 0;
  // For up to `requests` under way and `arrivals` expected. With neither, it only serves the other.
  virtual std::unique_ptr<QueuePair> make_queue_pair(std::size_t requests,
                                                     std::size_t arrivals) = 0;
  // Whether private memory stays under its registration when the process forks.
  virtual bool survives_fork() const = 0;

  // Some faults, such as an overrun, show in no completion. Someone must call `read_events` when
  // `events` is readable, and the queue pairs then have them at their next poll.
  virtual const os::Fd& events() const = 0;
  virtual void read_events() = 0;
};

bool is_built();
// Loads libibverbs, the first time.
std::shared_ptr<Device> open_device(const std::string& name, int port, int gid);

}  // namespace coterie::verbs
