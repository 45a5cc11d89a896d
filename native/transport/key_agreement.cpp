#include "transport/key_agreement.hpp"

#include <openssl/evp.h>

#include "transport/openssl.hpp"

namespace coterie::tls {
namespace {

using LibraryKey = Owned<EVP_PKEY, EVP_PKEY_free>;

LibraryKey private_key(const Key& bytes) {
  return LibraryKey(
      EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, bytes.data(), bytes.size()));
}

}  // namespace

KeyPair::KeyPair() {
  os::random_bytes(std::as_writable_bytes(std::span(private_)));
  const InLibrary in_library;
  const LibraryKey key = private_key(private_);
  std::size_t size = public_.size();
  check(key && EVP_PKEY_get_raw_public_key(key.get(), public_.data(), &size), "making a key");
}

void KeyPair::transform(bool wraps, const Key& theirs, std::span<const unsigned char> in,
                        unsigned char* out) const {
  const InLibrary in_library;
  const LibraryKey own = private_key(private_);
  const LibraryKey peer(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, theirs.data(), theirs.size()));
  const Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free> agreement(EVP_PKEY_CTX_new(own.get(), nullptr));
  Key shared, key;
  std::size_t size = shared.size();
  check(agreement && peer && EVP_PKEY_derive_init(agreement.get()) > 0 &&
            EVP_PKEY_derive_set_peer(agreement.get(), peer.get()) > 0 &&
            EVP_PKEY_derive(agreement.get(), shared.data(), &size) > 0 &&
            EVP_Digest(shared.data(), size, key.data(), nullptr, EVP_sha256(), nullptr),
        "agreeing on a key");

  const Owned<EVP_CIPHER_CTX, EVP_CIPHER_CTX_free> cipher(EVP_CIPHER_CTX_new());
  if (cipher) EVP_CIPHER_CTX_set_flags(cipher.get(), EVP_CIPHER_CTX_FLAG_WRAP_ALLOW);
  int written;
  check(cipher &&
            EVP_CipherInit_ex(cipher.get(), EVP_aes_256_wrap(), nullptr, key.data(), nullptr,
                              wraps) &&
            EVP_CipherUpdate(cipher.get(), out, &written, in.data(), in.size()) > 0,
        wraps ? "wrapping a key" : "unwrapping a key");
}

KeyPair::Wrapped KeyPair::wrap(const Key& secret, const Key& theirs) const {
  Wrapped wrapped;
  return transform(true, theirs, secret, wrapped.data()), wrapped;
}

Key KeyPair::unwrap(const Wrapped& wrapped, const Key& theirs) const {
  Wrapped room;  // OpenSSL may use as much as it is given.
  transform(false, theirs, wrapped, room.data());
  Key secret;
  return std::copy_n(room.begin(), secret.size(), secret.begin()), secret;
}

}  // namespace coterie::tls
