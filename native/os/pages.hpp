// Putting private pages in the place of shared ones, at the same address.
#pragma once

#include "os/os.hpp"

namespace coterie::os {

// `pages` map `segment` from `offset` on. They keep their contents, and whatever other threads
// write meanwhile, but other processes no longer reach them. If the kernel refuses, they stay
// shared and this returns false.
bool make_private(std::span<std::byte> pages, const Fd& segment, std::size_t offset) noexcept;

// A private copy of shared pages, made before a fork for the child to use in their place.
class Snapshot {
 public:
  Snapshot() = default;
  Snapshot(Snapshot&& other) noexcept : copy_(std::exchange(other.copy_, {})) {}
  ~Snapshot() { clear(); }

  // Writes only the pages that differ from the last time, so that children share the others.
  void update(std::span<const std::byte> pages) noexcept;
  // In the child. If there was no memory for a copy, the pages become unreadable.
  void replace(std::span<std::byte> pages) noexcept;
  void clear() noexcept;

 private:
  std::span<std::byte> copy_;
};

// Runs `before` ahead of every fork of this process, and then one of the others on each side.
void on_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

}  // namespace coterie::os
