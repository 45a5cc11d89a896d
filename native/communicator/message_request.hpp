// A send, receive or probe from its arguments to its result.
#pragma once

#include "communicator/call.hpp"
#include "communicator/staging.hpp"
#include "engine/message.hpp"

namespace coterie {

class MessageRequest final : public Message {
 public:
  MessageRequest() {}

  // Checks `call` for a group of `ranks`. It sends nothing, and throws BadArgument.
  void prepare(int ranks);
  std::string text() const override;
  // Once it has succeeded. Throws BadArgument if the message that a receive found doesn't suit it.
  void check_fit() const;
  // Ends a loose receive that has succeeded. Throws BadArgument if its message was too long.
  void finish_loose();

  Call call;
  Staging staging;

 private:
  void complete() override {
    if (!own && arrived_size == size) staging.finish();
  }
  bool expects(std::string_view other) const override;
};

}  // namespace coterie
