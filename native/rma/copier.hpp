// Copies scattered pieces, in order, about as fast as one piece of their total size.
//
// Processors read ahead only within a page, so each page of a scattered copy would begin with a
// wait for memory. A piece is therefore copied when the next is known, and fetches that on the way.
#pragma once

#include <cstdint>

#include "kernels/copy.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace coterie::rma {

class Copier {
 public:
  // `past_cache` suits a large copy that this core won't read again.
  explicit Copier(bool past_cache = false) : past_cache_(past_cache) {}
  ~Copier() { finish(); }

  void add(std::byte* into, const std::byte* from, std::size_t size) {
    const Piece next{into, from, size};
    if (previous_.size < kLeast || previous_.size > kMost) {
      copy_bytes(previous_.into, previous_.from, previous_.size, past_cache_);
    } else if (past_cache_) {
      copy<true>(previous_, next), streamed_ = true;
    } else {
      copy<false>(previous_, next);
    }
    previous_ = next;
  }

  void finish() {
    add(nullptr, nullptr, 0);
#if defined(__x86_64__)
    if (streamed_) _mm_sfence();  // a release store alone would not wait for those
#endif
    streamed_ = false;
  }

 private:
  static constexpr std::size_t kLine = 64, kLeast = 4 * kLine, kMost = 32 << 10;

  struct Piece {
    std::byte* into;
    const std::byte* from;
    std::size_t size;
  };

  template <bool kPastCache>
  static void copy(Piece piece, Piece next) {
    std::size_t done = -reinterpret_cast<std::uintptr_t>(piece.into) % kLine;
    std::memcpy(piece.into, piece.from, done);
    for (std::size_t ahead = 0; done + kLine <= piece.size; done += kLine, ahead += kLine) {
      if (ahead < next.size) {
        __builtin_prefetch(next.from + ahead);
        if (!kPastCache) __builtin_prefetch(next.into + ahead, 1);
      }
      kPastCache ? stream_line(piece.into + done, piece.from + done)
                 : void(std::memcpy(piece.into + done, piece.from + done, kLine));
    }
    std::memcpy(piece.into + done, piece.from + done, piece.size - done);
  }

  static void stream_line(std::byte* into, const std::byte* from) {
#if defined(__x86_64__)
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kLine; i += 16) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(into + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
#else
    std::memcpy(into, from, kLine);
#endif
  }

  const bool past_cache_;
  bool streamed_ = false;
  Piece previous_{};
};

}  // namespace coterie::rma
