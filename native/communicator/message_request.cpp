#include "communicator/message_request.hpp"

#include "engine/messages.hpp"

namespace coterie {

void MessageRequest::prepare(int ranks) {
  summary.kind = call.kind, summary.peer = call.peer;
  summary.number = call.any_tag ? 0 : call.tag, summary.flag = call.any_tag;
  const bool sends = action() == Action::kSend;
  require(call.peer >= (sends ? 0 : -1) && call.peer < ranks, "there is no such rank");
  require(!sends || (call.in && !call.any_tag), "a send needs an array and a tag");
  const Array& array = sends ? call.in : call.out;
  if (!call.descriptor.empty()) {
    descriptor.append(call.descriptor);
    if (sends) words = text();  // The summary would be that of its bytes.
  } else if (call.kind == Kind::kSendObject || call.kind == Kind::kRecvObject) {
    descriptor::append_object(descriptor);
  } else if (call.loose && !sends) {
    may_be_shorter = true;
  } else if (array) {
    descriptor::append(descriptor, array);
    summary.set_array(array.dtype, array.shape);
  }
  if (descriptor.size() > Messages::kLongestDescriptor) {
    throw BadArgument(BadArgument::kValue,
                      "this dtype takes over 32768 bytes to describe, which is too many");
  }
  if (array) data = sends ? staging.input(array) : staging.output(array), size = array.size;
  if (sends) input_size = size, is_synchronous = call.synchronous;
  is_large = size >= kLargeCall;
}

std::string MessageRequest::text() const {
  if (!words.empty()) return words;
  return in_words(summary, call.kind == Kind::kSend ? descriptor::in_words(descriptor) : "");
}

bool MessageRequest::expects(std::string_view other) const {
  if (!may_be_shorter) return Message::expects(other);
  return other.size() > 2 && other[1] == descriptor::kDense && !(other[0] & descriptor::kOffer);
}

void MessageRequest::finish_loose() {
  if (arrived_size > size) [[unlikely]] {
    throw BadArgument(BadArgument::kValue,
                      "the message from rank " + std::to_string(member) + " with tag " +
                          std::to_string(tag) + " is " + descriptor::in_words(arrived) + ", of " +
                          std::to_string(arrived_size) + " bytes, but the buffer has room for " +
                          std::to_string(size) + ". The message is dropped.");
  }
  if (arrived_size == size || call.out.is_dense()) return;
  // A strided array is unpacked as a whole, so the rest of it must be what it was.
  std::byte* const whole = staging.copy_of(call.out);
  copy_bytes(whole, data, arrived_size);
  call.out.unpack(whole);
}

void MessageRequest::check_fit() const {
  if (!unfit) [[likely]]
    return;
  const std::string wants = descriptor.empty() ? "an array" : descriptor::in_words(descriptor);
  throw BadArgument(BadArgument::kValue,
                    std::string(kind_names()[static_cast<int>(call.kind)]) + " expects " + wants +
                        ", but the next message from rank " + std::to_string(member) +
                        " with tag " + std::to_string(tag) + " is " +
                        descriptor::in_words(arrived) + ". It is still there to be received.");
}

}  // namespace coterie
