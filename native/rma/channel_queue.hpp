// The queue that needs nothing of a transport but a channel: the target does what the messages say.
#pragma once

#include <deque>

#include "rma/rma_channel.hpp"

namespace coterie::rma {

class ChannelQueue final : public Queue {
 public:
  ChannelQueue(RmaChannel& channel, std::uint64_t window, std::size_t depth)
      : channel_(channel), window_(window), depth_(depth) {}

  Limits limits() const override { return {depth_, depth_, channel_.chunk()}; }
  std::size_t post(std::span<const Request> chain) override;
  std::uint64_t poll() override;

  // Takes the reply that is next in the channel. Returns false if it isn't all there yet.
  bool receive(const Header& header);

 private:
  struct Read {
    std::uint64_t number;
    std::span<std::byte> into;
  };

  std::size_t send(std::span<const Request> chain);

  RmaChannel& channel_;
  const std::uint64_t window_;
  const std::size_t depth_;
  std::deque<Read> reads_;
  std::uint64_t done_ = 0;
  std::string refusal_;
};

}  // namespace coterie::rma
