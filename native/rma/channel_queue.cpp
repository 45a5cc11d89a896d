#include "rma/channel_queue.hpp"

#include "rma/copier.hpp"

namespace coterie::rma {
namespace {

constexpr std::size_t kMostEntries = 256;
// A request this large is a message of its own, which a socket moves with no copy at either end.
constexpr std::size_t kLeastAlone = 64 << 10;
// With its entries this fills two of TCP's largest segments, and stays in the cache on its way.
constexpr std::size_t kMostGathered = 124 << 10;

Entry entry_of(const Request& request) {
  return {request.offset, request.size, request.verb, request.op};
}

}  // namespace

std::size_t ChannelQueue::post(std::span<const Request> chain) {
  std::size_t count = 0;
  while (count < chain.size()) {
    const std::size_t sent = send(chain.subspan(count));
    if (sent == 0) break;
    count += sent;
  }
  return count;
}

// Sends as many as fit one message, and their reply another.
std::size_t ChannelQueue::send(std::span<const Request> chain) {
  std::size_t count = 0, room = 0, returned = 0;
  bool signalled = false;
  const std::size_t most = std::min(channel_.chunk(), kMostGathered);
  for (const Request& request : chain.first(std::min(chain.size(), kMostEntries))) {
    const Entry entry = entry_of(request);
    if (count > 0 && (request.size >= kLeastAlone || chain[0].size >= kLeastAlone ||
                      std::max(room + entry.room(), returned + entry.returned()) > most)) {
      break;
    }
    ++count, room += entry.room(), returned += entry.returned();
    signalled |= request.signalled;
  }
  const std::uint32_t number = chain[count - 1].number + kFirstCount;
  const std::uint32_t flag = signalled || returned ? std::uint32_t{kWantsReply} : 0;
  if (const Request& only = chain[0]; count == 1 && only.verb == Verb::kWrite) {
    return channel_.send({number, kStore | flag, window_, only.offset, only.size}, only.local);
  }

  const std::uint32_t size = count * sizeof(Entry) + room;
  std::byte* const start = channel_.reserve(size);
  if (!start) return 0;
  std::byte* data = start + count * sizeof(Entry);
  Copier copier;
  for (std::size_t i = 0; i < count; ++i) {
    const Request& request = chain[i];
    const Entry entry = entry_of(request);
    std::memcpy(start + i * sizeof entry, &entry, sizeof entry);
    copier.add(data, request.local + entry.returned(), entry.sent());
    data += entry.room();
    if (entry.returned()) reads_.push_back({request.number, {request.local, request.size}});
  }
  copier.finish();
  channel_.post({number, kChain | flag, window_, count, size}, start);
  return count;
}

std::uint64_t ChannelQueue::poll() {
  if (!refusal_.empty()) throw QueueError(QueueError::Kind::kRevoked, refusal_);
  return done_;
}

bool ChannelQueue::receive(const Header& header) {
  if (header.flags == kRefusal) {
    const auto* const words = reinterpret_cast<const char*>(channel_.payload());
    if (words && refusal_.empty()) refusal_.assign(words, header.size);
    return words;
  }
  const bool is_one_read = !reads_.empty() && reads_.front().into.size() == header.size;
  const std::byte* data = channel_.payload(is_one_read ? reads_.front().into.data() : nullptr);
  if (!data) return false;
  const std::uint64_t number =
      done_ + (header.call - static_cast<std::uint32_t>(done_ + kFirstCount));
  Copier copier;
  for (std::size_t left = header.size; !reads_.empty() && reads_.front().number <= number;) {
    const std::span<std::byte> into = reads_.front().into;
    if (into.size() > left) throw BadFrame();
    if (data != into.data()) copier.add(into.data(), data, into.size());
    data += into.size(), left -= into.size();
    reads_.pop_front();
  }
  done_ = number;
  return true;
}

}  // namespace coterie::rma
