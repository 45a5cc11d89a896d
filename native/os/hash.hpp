// A quick hash that is the same in every process. It finds mistakes, and is no defence against
// anyone who looks for a collision.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace coterie {

class Hash {
 public:
  Hash& add(std::uint64_t word) {
    state_ = (state_ ^ word) * 0x9e3779b97f4a7c15;
    state_ ^= state_ >> 29;
    return *this;
  }
  Hash& add_bytes(std::string_view bytes) {
    add(bytes.size());
    for (std::uint64_t word; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
      std::memcpy(&word, bytes.data(), sizeof word);
      add(word);
    }
    std::uint64_t rest = 0;
    for (const unsigned char each : bytes) rest = rest << 8 | each;
    return add(rest);
  }
  // Never zero.
  std::uint64_t value() const { return state_ ? state_ : 1; }

 private:
  std::uint64_t state_ = 0x243f6a8885a308d3;
};

}  // namespace coterie
