// Hands a secret to another process past eavesdroppers: X25519, SHA-256 and AES key wrap (RFC
// 3394).
#pragma once

#include "transport/tls.hpp"

namespace coterie::tls {

class KeyPair {
 public:
  using Wrapped = std::array<unsigned char, sizeof(Key) + 8>;

  KeyPair();

  const Key& public_key() const { return public_; }
  // For the holder of `theirs`, who unwraps it with this pair's public key. Both throw
  // std::runtime_error for what no pair has made.
  Wrapped wrap(const Key& secret, const Key& theirs) const;
  Key unwrap(const Wrapped& wrapped, const Key& theirs) const;

 private:
  void transform(bool wraps, const Key& theirs, std::span<const unsigned char> in,
                 unsigned char* out) const;

  Key private_, public_;
};

}  // namespace coterie::tls
