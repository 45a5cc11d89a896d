#include "transport/rank_segment.hpp"

#include <algorithm>
#include <cstring>

namespace coterie::shm {

FrameRing::FrameRing(std::byte* memory, std::size_t size)
    : counts_(*reinterpret_cast<Counts*>(memory)), bytes_(memory + sizeof(Counts), memory + size) {}

std::size_t FrameRing::write(os::Bytes bytes) {
  const std::uint64_t written = counts_.written;
  const std::size_t size = std::min(bytes.size(), bytes_.size() - (written - counts_.read));
  const std::size_t at = written % bytes_.size(), first = std::min(size, bytes_.size() - at);
  std::memcpy(&bytes_[at], bytes.data(), first);
  std::memcpy(bytes_.data(), bytes.data() + first, size - first);
  if (size < bytes.size()) counts_.wants_room = true;
  counts_.written = written + size;
  return size;
}

bool FrameRing::read(std::string& into) {
  const std::uint64_t read = counts_.read;
  const std::size_t size = std::min<std::size_t>(counts_.written - read, bytes_.size());
  const std::size_t at = read % bytes_.size(), first = std::min(size, bytes_.size() - at);
  const char* const start = reinterpret_cast<const char*>(bytes_.data());
  into.append(start + at, first).append(start, size - first);
  counts_.read = read + size;
  return counts_.wants_room.exchange(false);
}

RankSegment::RankSegment(const os::Fd& segment, int local_size, std::function<void()> wake_service)
    : mapping_(segment, 0, size(local_size)),
      local_size_(local_size),
      doorbell_(mapping_.data(), std::move(wake_service)) {}

// The sizes here and in engine/pair_channel.cpp keep a rank under 6 MiB, up to 256 on a host.
std::size_t RankSegment::ring_offset(int index, int local_size) {
  const std::size_t each =
      std::clamp((256 << 10) / local_size, 2 << 10, 32 << 10) / kApart * kApart;
  return flags_offset(kFlags, local_size) + (local_size > 1 ? index * each : 0);
}

std::size_t RankSegment::size_of(Pool pool, int local_size) {
  if (local_size <= kMostWithRings) return 0;
  return pool == kMessagePool ? 1280 << 10 : local_size <= 64 ? 1 << 20 : 512 << 10;
}

std::size_t RankSegment::offset_of(int pool, int local_size) {
  std::size_t offset = round_up(ring_offset(local_size, local_size), os::page_size());
  while (--pool >= 0) offset += size_of(static_cast<Pool>(pool), local_size);
  return offset;
}

FrameRing RankSegment::ring_to(int index) const {
  const std::size_t offset = ring_offset(index, local_size_);
  return {mapping_.data() + offset, ring_offset(index + 1, local_size_) - offset};
}

std::span<std::byte> RankSegment::pool(Pool pool) const {
  return {mapping_.data() + offset_of(pool, local_size_), size_of(pool, local_size_)};
}

}  // namespace coterie::shm
