// Where a rank answers `coterie status`. The handshake is the whole question, so there is nothing
// to parse, and the answer is one frame.
#pragma once

#include <functional>

#include "control/frame.hpp"
#include "transport/tls.hpp"

namespace coterie {

struct StatusServer {
  static constexpr std::string_view kIdentity = "status";

  // Opens nothing but the status server. The kernel vouches for the user of a Unix socket, who
  // needs none.
  tls::Key key;
  // `own_user` if it goes out on such a socket.
  std::function<Frame(bool own_user)> answer;

  const tls::Key& key_for(bool own_user) const {
    static constexpr tls::Key kNone{};
    return own_user ? kNone : key;
  }
};

class Answer {
 public:
  Answer(const StatusServer& status_server, const os::Fd& socket)
      : frame_(status_server.answer(os::is_unix(socket))) {}

  // Writes what the socket takes. Returns whether that was the end of it.
  bool send(tls::Session& session, const os::Fd& socket) {
    const os::Transfer transfer = session.write(socket, frame_.bytes().subspan(sent_));
    return transfer.ended || (sent_ += transfer.bytes) == frame_.bytes().size();
  }

 private:
  Frame frame_;
  std::size_t sent_ = 0;
};

}  // namespace coterie
