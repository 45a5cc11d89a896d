#include "transport/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <cstring>

#include "transport/openssl.hpp"

namespace coterie::tls {
namespace {

constexpr char kSuite[] = "TLS_AES_128_GCM_SHA256";
constexpr unsigned char kSuiteNumber[] = {0x13, 0x01};
// RFC 8446 allows this suite 2^24.5 records under one key, and OpenSSL leaves that to its caller.
constexpr std::int64_t kRecordsForAKey = 1 << 22;
constexpr std::size_t kRecord = SSL3_RT_MAX_PLAIN_LENGTH;
// What one system call moves. It stays in the cache between the cipher and the kernel.
constexpr std::size_t kBatch = 128 << 10;
// The server's last word. Until it comes, a client may yet be dropped as a stranger.
constexpr std::byte kAccepted[] = {std::byte{1}};
// What a server finds for a wrong key, the alerts with which it may say so, and what a client finds
// of a server that has no key.
constexpr int kDenials[] = {SSL_R_BINDER_DOES_NOT_VERIFY, SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER,
                            SSL_R_TLSV1_ALERT_DECRYPT_ERROR, SSL_R_CERTIFICATE_VERIFY_FAILED};

}  // namespace

struct Session::Callbacks {
  static Session& of(SSL* ssl) { return *static_cast<Session*>(SSL_get_app_data(ssl)); }
  static Session& of(BIO* bio) { return *static_cast<Session*>(BIO_get_data(bio)); }

  static SSL_SESSION* pre_shared(SSL* ssl, const Key& key) {
    Owned<SSL_SESSION, SSL_SESSION_free> made(SSL_SESSION_new());
    const SSL_CIPHER* const suite = SSL_CIPHER_find(ssl, kSuiteNumber);
    const bool is_made = made && suite &&
                         SSL_SESSION_set1_master_key(made.get(), key.data(), key.size()) &&
                         SSL_SESSION_set_cipher(made.get(), suite) &&
                         SSL_SESSION_set_protocol_version(made.get(), TLS1_3_VERSION);
    return is_made ? made.release() : nullptr;
  }
  static int offer_key(SSL* ssl, const EVP_MD*, const unsigned char** identity, std::size_t* size,
                       SSL_SESSION** shared) {
    const Session& self = of(ssl);
    *identity = reinterpret_cast<const unsigned char*>(self.identity_.data());
    *size = self.identity_.size();
    return (*shared = pre_shared(ssl, self.key_)) != nullptr;
  }
  static int find_key(SSL* ssl, const unsigned char* identity, std::size_t size,
                      SSL_SESSION** shared) noexcept try {
    Session& self = of(ssl);
    self.identity_.assign(reinterpret_cast<const char*>(identity), size);
    const Key* const key = self.find_key_(self.identity_);
    return key && (*shared = pre_shared(ssl, *key));
  } catch (const std::exception&) {
    return 0;
  }

  static int write(BIO* bio, const char* bytes, std::size_t size, std::size_t* taken) noexcept try {
    of(bio).output_.append(bytes, *taken = size);
    return 1;
  } catch (const std::exception&) {
    return 0;
  }
  static int read(BIO* bio, char* into, std::size_t most, std::size_t* given) {
    Session& self = of(bio);
    BIO_clear_retry_flags(bio);
    if ((*given = self.receive(std::as_writable_bytes(std::span(into, most))))) return 1;
    self.is_starved_ = true;
    return BIO_set_retry_read(bio), 0;
  }

  // These two last as long as the process.
  static SSL_CTX* context() {
    static SSL_CTX* const made = [] {
      SSL_CTX* const context = SSL_CTX_new(TLS_method());
      check(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
                SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
                SSL_CTX_set_ciphersuites(context, kSuite) && SSL_CTX_set_num_tickets(context, 0),
            "setting up TLS 1.3");
      // It trusts no authority, so a server that answers with a certificate is refused.
      SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
      // With the default list, a handshake of OpenSSL 3.0 takes ten times as long. A build that
      // lacks X25519, as for FIPS, keeps that list.
      if (!SSL_CTX_set1_groups_list(context, "X25519:P-256")) ERR_clear_error();
      SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
      SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
      SSL_CTX_set_psk_use_session_callback(context, offer_key);
      SSL_CTX_set_psk_find_session_callback(context, find_key);
      return context;
    }();
    return made;
  }
  static const BIO_METHOD* method() {
    static const BIO_METHOD* const made = [] {
      BIO_METHOD* const method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "coterie");
      const auto control = [](BIO*, int what, long, void*) { return long{what == BIO_CTRL_FLUSH}; };
      check(method && BIO_meth_set_write_ex(method, write) && BIO_meth_set_read_ex(method, read) &&
                BIO_meth_set_ctrl(method, control),
            "setting up TLS 1.3");
      return method;
    }();
    return made;
  }
};

Session::Session(const Key& key, std::string identity)
    : key_(key), identity_(std::move(identity)) {}

Session::Session(FindKey find_key) : find_key_(std::move(find_key)) {}

Session::~Session() {
  if (!ssl_) return;
  if (const InLibrary usable; usable) SSL_free(ssl_);
}

void Session::open_library_session() {
  Owned<SSL, SSL_free> made(SSL_new(Callbacks::context()));
  BIO* const bio = made ? BIO_new(Callbacks::method()) : nullptr;
  check(bio, "opening a connection");
  BIO_set_data(bio, this), BIO_set_init(bio, 1);
  SSL_set_bio(ssl_ = made.release(), bio, bio);
  SSL_set_app_data(ssl_, this);
  if (!find_key_) return SSL_set_connect_state(ssl_);
  SSL_set_verify(ssl_, SSL_VERIFY_NONE, nullptr);  // it has no certificate, and so needs the key
  SSL_set_accept_state(ssl_);
}

Session::State Session::shake_hands(const os::Fd& socket) {
  if (!is_proven_ && refusal_.empty()) {
    const InLibrary in_library;
    if (!ssl_) open_library_session();
    socket_ = &socket, is_starved_ = false;
    // A client's first bytes wait for its socket to connect, and a read would take that one's
    // error.
    if (has_unsent() && !flush(socket)) return end_.ended ? State::kFailed : State::kPending;
    is_dry_ = !find_key_ && SSL_in_before(ssl_);
    is_proven_ = SSL_do_handshake(ssl_) == 1 && SSL_session_reused(ssl_);
    if (!is_proven_ && !is_starved_) note_refusal(socket);
    if (is_proven_ && find_key_) encrypt(kAccepted);
  }
  if (flush(socket) && is_proven_) {
    std::byte word[sizeof kAccepted];
    if (find_key_ || read(socket, word).bytes) return State::kOpen;
  }
  return is_denied_ ? State::kDenied : end_.ended || is_shut_ ? State::kFailed : State::kPending;
}

void Session::note_refusal(const os::Fd& socket) {
  const unsigned long code = ERR_peek_last_error();
  const char* const reason = ERR_reason_error_string(code);
  ERR_clear_error();
  refusal_ = reason ? reason : "no reason was given";
  is_denied_ = !is_proven_ && std::ranges::count(kDenials, ERR_GET_REASON(code));
  flush(socket);  // an alert, which tells the other end
  end_.ended = true;
}

bool Session::flush(const os::Fd& socket) {
  if (output_.empty()) return true;
  const os::Transfer transfer = os::write(socket, std::as_bytes(std::span(output_)).subspan(sent_));
  if (transfer.ended && !is_proven_) end_ = transfer;
  is_shut_ = transfer.ended;
  if ((sent_ += transfer.bytes) < output_.size()) return false;
  output_.clear(), sent_ = 0;
  return true;
}

bool Session::encrypt(os::Bytes bytes) {
  if (bytes.empty()) return true;
  if ((records_left_ -= (bytes.size() + kRecord - 1) / kRecord) < 0) {
    records_left_ = kRecordsForAKey;
    if (!SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED)) return false;
  }
  std::size_t taken;
  return SSL_write_ex(ssl_, bytes.data(), bytes.size(), &taken);
}

os::Transfer Session::write(const os::Fd& socket, os::Bytes first, os::Bytes second) {
  const std::size_t size = first.size() + second.size();
  std::size_t written = 0;
  while (refusal_.empty() && flush(socket)) {
    if ((written += std::exchange(owed_, 0)) >= size) return {size};
    const os::Bytes head = first.subspan(std::min(written, first.size()));
    const os::Bytes tail = second.subspan(written - (first.size() - head.size()));
    const std::size_t of_head = std::min(head.size(), kBatch);
    const std::size_t of_tail = of_head < head.size() ? 0 : std::min(tail.size(), kBatch);
    const InLibrary in_library;
    if (!encrypt(head.first(of_head)) || !encrypt(tail.first(of_tail))) note_refusal(socket);
    owed_ = of_head + of_tail;
  }
  return {written, is_shut_ || !refusal_.empty()};
}

void Session::read_ahead() {
  const InLibrary in_library;
  SSL_set_read_ahead(ssl_, 1);
  SSL_set_default_read_buffer_len(ssl_, kBatch / 2 + kRecord);
  SSL_free_buffers(ssl_);  // so that it makes the larger one
  reads_ahead_ = true;
}

std::size_t Session::receive(std::span<std::byte> into) {
  if (const std::size_t size = std::min(into.size(), peeked_.size())) {
    std::memcpy(into.data(), peeked_.data(), size);
    return peeked_ = peeked_.subspan(size), size;
  }
  if (is_dry_ || end_.ended) return 0;
  const os::Transfer transfer = os::read(*socket_, into);
  if (transfer.ended) end_ = transfer;
  is_dry_ = transfer.bytes < into.size();
  return transfer.bytes;
}

os::Transfer Session::read(const os::Fd& socket, std::span<std::byte> into) {
  if (!refusal_.empty()) return end_;
  socket_ = &socket, is_dry_ = false;
  // Most polls find nothing, and asking OpenSSL would cost as much again as the system call.
  if (is_starved_ && reads_ahead_) {
    if ((peeked_ = std::span(peek_buffer_).first(receive(peek_buffer_))).empty()) return end_;
  }
  const InLibrary in_library;
  std::size_t total = 0;
  for (is_starved_ = false; total < into.size() && !is_starved_;) {
    if (std::size_t size; SSL_read_ex(ssl_, &into[total], into.size() - total, &size)) {
      total += size;
      is_starved_ = is_dry_ && peeked_.empty() && !SSL_has_pending(ssl_);
    } else if (!std::exchange(is_starved_, true)) {
      note_refusal(socket);
    }
  }
  return total ? os::Transfer{total} : end_;
}

Stream::Stream(os::Fd socket, std::unique_ptr<Session> session, std::string link)
    : socket_(std::move(socket)), session_(std::move(session)), link_(std::move(link)) {
  session_->read_ahead();
}

os::Transfer Stream::read(std::span<std::byte> into) {
  const os::Transfer transfer = session_->read(socket_, into);
  if (transfer.ended && !session_->refusal().empty()) trouble_ = tampering(link_, *session_);
  return transfer;
}

std::string tampering(const std::string& link, const Session& session) {
  return "what travelled on " + link + " was altered on the way (TLS: " + session.refusal() + ")";
}

}  // namespace coterie::tls
