#include "transport/openssl.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace coterie::tls {
namespace {

constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t library = kUnlocked;

}  // namespace

InLibrary::InLibrary() {
  [[maybe_unused]] static const bool is_set_up = [] {
    check(OPENSSL_init_ssl(0, nullptr), "starting");
    const auto shut = [] { pthread_rwlock_wrlock(&library); };
    pthread_atfork(shut, [] { pthread_rwlock_unlock(&library); }, [] { library = kUnlocked; });
    return std::atexit(shut);  // after OpenSSL's own handler was registered, so it runs before
  }();
  is_held_ = pthread_rwlock_rdlock(&library) == 0;
}

InLibrary::~InLibrary() {
  if (is_held_) pthread_rwlock_unlock(&library);
}

void check(bool succeeded, const char* doing) {
  if (succeeded) return;
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  throw std::runtime_error(std::string("OpenSSL failed in ") + doing + ": " +
                           (reason ? reason : "it gave no reason"));
}

}  // namespace coterie::tls
