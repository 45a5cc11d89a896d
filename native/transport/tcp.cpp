#include "transport/tcp.hpp"

#include <algorithm>
#include <cstring>

namespace coterie::tcp {
namespace {

// One read fetches a header together with a payload of up to this size.
constexpr std::size_t kReadAhead = 8192;
// A payload that lies in the buffer is aligned to this, which suits any type.
constexpr std::size_t kAlignment = 16;
// Up to here, copying header and payload together is quicker than a gathering write.
constexpr std::size_t kJoinedWrite = 2048;

// The kernel tends to copy a message to the start of a page, with `rep movsb`. On some AMD
// processors that is 25 times slower if the target lies less than 32 bytes past the source within
// a page, as it would for NumPy's large arrays. A gap behind the header moves it on.
constexpr std::size_t kGap = 32;

std::size_t gap_before(const std::byte* payload) {
  const std::size_t ahead = (sizeof(Header) - reinterpret_cast<std::uintptr_t>(payload)) % 4096;
  return 0 < ahead && ahead < kGap ? kGap : 0;
}

}  // namespace

std::size_t Stream::write(os::Bytes first, os::Bytes second) {
  const os::Transfer transfer = byte_stream_->write(first, second);
  write_ended_ |= transfer.ended;
  activity_ += transfer.bytes;
  return transfer.bytes;
}

std::size_t Stream::read(std::byte* into, std::size_t most) {
  if (read_ended_) return 0;
  const os::Transfer transfer = byte_stream_->read({into, most});
  read_ended_ = transfer.ended;
  activity_ += transfer.bytes;
  return transfer.bytes;
}

void Stream::send(Header header, const std::byte* payload) {
  header.stamp = header.size > kJoinedWrite ? gap_before(payload) : 0;
  std::byte joined[sizeof(Header) + kJoinedWrite];
  os::Bytes first(joined, sizeof(Header) + header.stamp), second(payload, header.size);
  std::memcpy(joined, &header, sizeof header);
  std::memset(joined + sizeof header, 0, kGap);
  if (header.size <= kJoinedWrite) {
    std::copy(second.begin(), second.end(), joined + sizeof header);
    first = {joined, sizeof header + header.size};
    second = {};
  }
  const std::size_t sent = backlog_.empty() ? write(first, second) : 0;
  const std::size_t left = first.size() + second.size() - sent;
  if (left == 0) return;
  second = second.last(std::min(left, second.size()));
  first = first.last(left - second.size());
  Piece piece{os::allocate(left), 0, left};
  std::copy(second.begin(), second.end(), std::copy(first.begin(), first.end(), &piece.bytes[0]));
  backlog_.push_back(std::move(piece));
  backlog_bytes_ += left;
}

void Stream::flush() {
  while (!backlog_.empty() && !write_ended_) {
    Piece& piece = backlog_.front();
    const std::size_t sent = write({&piece.bytes[piece.sent], piece.size - piece.sent}, {});
    backlog_bytes_ -= sent;
    if ((piece.sent += sent) < piece.size) return;
    backlog_.pop_front();
  }
}

// Reads until `needed` bytes lie at `begin_`, which it aligns.
bool Stream::fill(std::size_t needed) {
  const std::size_t have = end_ - begin_;
  if (have >= needed && begin_ % kAlignment == 0) return true;
  const std::size_t wanted = std::max(needed, kReadAhead) + sizeof(Header);
  if (wanted > capacity_) {
    os::Memory larger = os::allocate(wanted);
    if (have) std::memcpy(&larger[0], &buffer_[begin_], have);
    buffer_ = std::move(larger);
    capacity_ = wanted;
    begin_ = 0;
  } else if (have == 0 || begin_ % kAlignment || begin_ + needed > capacity_) {
    std::memmove(&buffer_[0], buffer_.get() + begin_, have);
    begin_ = 0;
  }
  end_ = begin_ + have;
  if (have < needed) end_ += read(&buffer_[end_], std::min(capacity_ - end_, wanted - have));
  return end_ - begin_ >= needed;
}

const Header* Stream::header() {
  if (has_header_) return &header_;
  if (!fill(sizeof(Header))) return nullptr;
  std::memcpy(&header_, &buffer_[begin_], sizeof header_);
  if (header_.size > kLargestPayload || header_.location != Location::kInline ||
      header_.stamp > kGap) {
    read_ended_ = true;  // no rank sends this
    return nullptr;
  }
  if (!fill(sizeof header_ + header_.stamp)) return nullptr;
  begin_ += sizeof header_ + header_.stamp;
  has_header_ = true;
  return &header_;
}

const std::byte* Stream::payload(std::byte* into) {
  const std::size_t size = header_.size;
  if (!into || (bypassed_ == 0 && end_ - begin_ >= size)) {
    return fill(size - bypassed_) ? buffer_.get() + begin_ : nullptr;
  }
  const std::size_t buffered = std::min(end_ - begin_, size - bypassed_);
  std::memcpy(into + bypassed_, buffer_.get() + begin_, buffered);
  begin_ += buffered;
  bypassed_ += buffered;
  if (bypassed_ < size) bypassed_ += read(into + bypassed_, size - bypassed_);
  return bypassed_ == size ? into : nullptr;
}

void Stream::release() {
  begin_ += header_.size - bypassed_;
  bypassed_ = 0;
  has_header_ = false;
}

}  // namespace coterie::tcp
