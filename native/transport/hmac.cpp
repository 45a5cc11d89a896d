#include "transport/hmac.hpp"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "transport/openssl.hpp"

namespace coterie::tls {

Signature sign(std::string_view key, std::span<const std::byte> data) {
  const InLibrary library;
  Signature signature;
  check(library && HMAC(EVP_sha256(), key.data(), key.size(),
                        reinterpret_cast<const unsigned char*>(data.data()), data.size(),
                        signature.data(), nullptr),
        "signing");
  return signature;
}

bool verify(std::string_view key, std::span<const std::byte> data, const void* signature) {
  const Signature expected = sign(key, data);
  return CRYPTO_memcmp(expected.data(), signature, expected.size()) == 0;
}

}  // namespace coterie::tls
