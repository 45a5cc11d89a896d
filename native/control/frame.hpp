// Control frames: a length, then numbers and texts. They travel only between proven members.
#pragma once

#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "os/os.hpp"

namespace coterie {

enum class Topic : std::uint8_t {
  kHello,      // to a rank on this host: descriptors of my segment and arena
  kOutbox,     // channel, reader: the descriptor of my outbox
  kDial,       // channel: please open the TCP stream, which is the lower rank's to do
  kDrain,      // my messages to you have filled their channel
  kReport,     // group, and where I stand in it
  kFailure,    // group, and its Failure
  kLeave,      // group, and my Departure from it
  kAgreement,  // group, and a Agreement::Matter
  kGoodbye,    // my last frame
  kQuit,       // window, and why none of my requests for it count any more
  kGone,       // news of a third rank's end
  kWelcome,    // I have accepted your link, and so will say goodbye on it
  kShortage,   // rank, and a count that is odd while it is out of descriptors
};

struct BadFrame : std::runtime_error {
  BadFrame() : std::runtime_error("it sent a malformed control frame") {}
};

class Frame {
 public:
  static constexpr std::size_t kLongest = 1 << 20;
  using Length = std::uint32_t;

  explicit Frame(Topic topic) {
    bytes_.reserve(64);
    bytes_.resize(sizeof(Length));
    choice(topic);
  }

  Frame& number(std::uint64_t value) { return append(&value, sizeof value); }
  template <class Enum>
  Frame& choice(Enum value) {
    return number(static_cast<std::uint64_t>(value));
  }
  Frame& text(std::string_view value) {
    return number(value.size()).append(value.data(), value.size());
  }
  Frame& pass(os::SharedFd fd) {
    passed_.push_back(std::move(fd));
    return *this;
  }

  // To be sent in one write. It takes no more fields afterwards, and `next` passes nothing.
  void join(const Frame& next) { bytes_ += next.bytes_; }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(bytes_)); }
  std::span<const os::SharedFd> passed() const { return passed_; }

 private:
  Frame& append(const void* data, std::size_t size) {
    bytes_.append(static_cast<const char*>(data), size);
    const Length length = bytes_.size() - sizeof length;
    std::memcpy(bytes_.data(), &length, sizeof length);
    return *this;
  }

  std::string bytes_;
  std::vector<os::SharedFd> passed_;
};

// Reads a frame's fields in the order they were written. Throws BadFrame past its end.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t number() {
    std::uint64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::uint64_t number_below(std::uint64_t limit) {
    const std::uint64_t value = number();
    if (value >= limit) throw BadFrame();
    return value;
  }
  template <class Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(number_below(static_cast<std::uint64_t>(last) + 1));
  }
  std::string text() { return std::string(take(number())); }

 private:
  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) throw BadFrame();
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

// Gives the Fields of each whole frame that `input` begins with, and takes those off it.
template <class Visit>
void take_frames(std::string& input, Visit visit) {
  std::string_view rest = input;
  for (Frame::Length length; rest.size() >= sizeof length;) {
    std::memcpy(&length, rest.data(), sizeof length);
    if (length > Frame::kLongest) throw BadFrame();
    if (rest.size() < sizeof length + length) break;
    visit(Fields(rest.substr(sizeof length, length)));
    rest.remove_prefix(sizeof length + length);
  }
  input.erase(0, input.size() - rest.size());
}

}  // namespace coterie
