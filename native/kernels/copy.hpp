// Copies bytes in the way that suits their number.
#pragma once

#include <cstddef>
#include <cstring>

namespace coterie {

void copy_long(std::byte* into, const std::byte* from, std::size_t size, bool past_cache);

inline void copy_bytes(std::byte* into, const std::byte* from, std::size_t size,
                       bool past_cache = false) {
  if (size > 2048) return copy_long(into, from, size, past_cache);
  if (size) std::memcpy(into, from, size);
}

// For a cache line or two, which would take less time than a call of memcpy.
inline void copy_short(void* out, const void* in, std::size_t size) {
  auto* const into = static_cast<std::byte*>(out);
  auto* const from = static_cast<const std::byte*>(in);
  const auto both_ends = [&](std::size_t width) {
    std::memcpy(into + size - width, from + size - width, width);
    std::memcpy(into, from, width);
  };
  if (size >= 16) {
    both_ends(16);
    for (std::size_t i = 16; i + 16 < size; i += 16) std::memcpy(into + i, from + i, 16);
  } else if (size >= 8) {
    both_ends(8);
  } else if (size >= 4) {
    both_ends(4);
  } else if (size >= 2) {
    both_ends(2);
  } else if (size) {
    *into = *from;
  }
}

}  // namespace coterie
