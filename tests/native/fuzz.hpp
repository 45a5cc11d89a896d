// What the fuzzer's targets share. No target listens or dials: its bytes come from the input.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include "calls.hpp"

namespace coterie::testing {

using Input = FuzzedDataProvider;

void fuzz_control(Input& input);
void fuzz_handshake(Input& input);
void fuzz_stream(Input& input);
void fuzz_collectives(Input& input);
void fuzz_messages(Input& input);
void fuzz_requests(Input& input);
void fuzz_replies(Input& input);

// Mostly one that means something: small, or close to the end of 32 or 64 bits.
inline std::uint64_t number(Input& input) {
  const std::uint8_t first = input.ConsumeIntegral<std::uint8_t>();
  if (first < 128) return first % 16;
  if (first < 192) return input.ConsumeIntegral<std::uint8_t>();
  if (first < 208) return input.ConsumeIntegral<std::uint16_t>();
  if (first < 240) return kFirstCount + first % 8;
  return first < 248 ? std::uint64_t{0} - (first - 239) : input.ConsumeIntegral<std::uint64_t>();
}

inline void append(std::string& bytes, const auto& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Gives what has been put in `arrived`, and takes all that is written.
struct Script final : ByteStream {
  os::Transfer write(os::Bytes first, os::Bytes second) override {
    // A copy, so that the sanitizer sees a read of each.
    for (const os::Bytes each : {first, second}) sent.assign(each.begin(), each.end());
    return {first.size() + second.size()};
  }
  os::Transfer read(std::span<std::byte> into) override {
    const std::size_t size = arrived.copy(reinterpret_cast<char*>(into.data()), into.size());
    arrived.erase(0, size);
    return {size};
  }
  bool delivered() override { return true; }
  void watch(os::Poller&, unsigned, std::uint64_t) override {}

  std::string arrived;
  std::vector<std::byte> sent;
};

// Rank 0 of three, on a host of its own. The input speaks for rank 1. Nothing tends the
// connection manager, so the dials that it notes are never made.
struct Subject {
  Script& byte_stream(std::uint64_t channel) {
    auto script = std::make_unique<Script>();
    Script& result = *script;
    control.on_stream(1, channel, std::move(script));
    return result;
  }

  ControlPlane control{0, {1, 2}, std::vector<os::Address>(3, {"127.0.0.1", -1}), {}, {}};
  const std::shared_ptr<Membership> membership = whole_group(control);
};

}  // namespace coterie::testing
