// Wakes a rank's sleeping threads, from its own process or from another on the host.
#pragma once

#include "os/os.hpp"
#include "transport/message.hpp"

namespace coterie {

// Sleepers say by a bit which channel they wait on, so that traffic on others leaves them asleep.
//
// A sender posts its message and then looks for sleepers with no fence in between, as a fence would
// add a trip between cores to every message. Its look can thus pass its own post, but only by the
// time that a store takes to leave the core. A sleeper polls again a system call after arming,
// which is longer, and never sleeps beyond a tick, so at worst a wake is late and never lost.
class Doorbell {
 public:
  static constexpr std::uint32_t kEveryChannel = ~0u;
  // The two ends of one-sided calls have bits of their own, and so has the message engine.
  static constexpr std::uint32_t kOrigin = 2, kTarget = 4;
  static std::uint32_t bit_of(std::uint64_t channel) { return channel ? 8u << channel % 29 : 1u; }

  // `memory` is a zeroed cache line that both sides have mapped.
  Doorbell(std::byte* memory, std::function<void()> wake_service)
      : memory_(memory), wake_service_(std::move(wake_service)) {}
  // For its owner, before any other rank has it.
  void start() const { page().rings = kFirstCount; }

  void wake_service() const { wake_service_(); }

  bool has_sleeper(std::uint32_t channels) const {
    return page().sleepers.load(std::memory_order_relaxed) & both(channels);
  }

  [[gnu::noinline]] void ring(std::uint32_t channels) const {
    const std::uint64_t woken = page().sleepers.fetch_and(~both(channels)) & both(channels);
    if (static_cast<std::uint32_t>(woken)) {
      ++page().rings;
      os::futex_wake(page().rings, channels);
    }
    if (woken >> 32) wake_service();
  }

  // Returns the ticket for `sleep`. It is read first, so any ring that clears the bit changes it.
  std::uint32_t arm(std::uint32_t channels) const {
    const std::uint32_t ticket = page().rings;
    page().sleepers |= channels;
    return ticket;
  }
  void sleep(std::uint32_t ticket, std::uint32_t channels, Nanos deadline) const {
    os::futex_wait(page().rings, ticket, channels, deadline);
  }
  // The service thread sleeps on its sockets instead.
  void arm_service(std::uint32_t channels) const {
    page().sleepers |= std::uint64_t{channels} << 32;
  }
  bool wakes_service(std::uint32_t channels) const { return page().sleepers >> 32 & channels; }

 private:
  struct Page {
    std::atomic<std::uint64_t> sleepers;  // callers in the low half, the service thread in the high
    std::atomic<std::uint32_t> rings;
  };
  static std::uint64_t both(std::uint32_t channels) {
    return std::uint64_t{channels} << 32 | channels;
  }
  Page& page() const { return *reinterpret_cast<Page*>(memory_); }

  std::byte* const memory_;
  const std::function<void()> wake_service_;
};

}  // namespace coterie
