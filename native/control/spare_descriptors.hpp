// Keeps a rank going when its process has run out of descriptors, and knows when it has.
#pragma once

#include <system_error>
#include <vector>

#include "os/net.hpp"

namespace coterie {

class SpareDescriptors {
 public:
  // `on_change` is called when this process begins or ceases to be held up for want of descriptors,
  // and `on_chore` when `tend` has new work.
  SpareDescriptors(std::function<void()> on_change, std::function<void()> on_chore)
      : on_change_(std::move(on_change)), on_chore_(std::move(on_chore)) {
    refill();
  }

  // Calls `take`, which needs descriptors only for a moment, and if it throws for want of them once
  // more with those that were kept for this. If it throws again, the shortage is made known.
  void lend_to(const std::function<void()>& take) {
    for (bool is_last = false;; is_last = true) {
      try {
        return take();
      } catch (const std::system_error& error) {
        if (!os::is_shortage(error.code().value())) throw;
        if (is_last) {
          note_shortage();
          throw;
        }
        if (!std::exchange(kept_, {}).empty()) on_chore_();
      }
    }
  }
  void note_shortage() {
    if (!std::exchange(short_until_, os::now() + kShortageLasts)) on_change_(), on_chore_();
  }
  // Returns when it wants to be called again.
  Nanos tend(Nanos now) {
    refill();
    if (short_until_ && short_until_ <= now) short_until_ = 0, on_change_();
    return short_until_ ? short_until_ : kept_.size() < kKept ? now + kSecond : kNever;
  }

 private:
  // A segment and the connection that brings it, and one segment on its way out. With only two,
  // each direction could hold one and wait for the other.
  static constexpr std::size_t kKept = 3;
  // Whatever lacks a descriptor tries again well within this time, so then nothing lacks one.
  static constexpr Nanos kShortageLasts = 500 * kMillisecond;

  void refill() try {
    while (kept_.size() < kKept) kept_.push_back(os::make_event());
  } catch (const std::system_error&) {
  }

  const std::function<void()> on_change_, on_chore_;
  std::vector<os::SharedFd> kept_;
  Nanos short_until_ = 0;  // while not 0, descriptors count as used up
};

}  // namespace coterie
