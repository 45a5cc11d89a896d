// Messages in both directions on one byte stream, which is a TCP connection or stands in for one.
#pragma once

#include <deque>

#include "transport/byte_stream.hpp"
#include "transport/message.hpp"

namespace coterie::tcp {

class Stream {
 public:
  explicit Stream(std::unique_ptr<ByteStream> byte_stream) : byte_stream_(std::move(byte_stream)) {}

  ByteStream& byte_stream() const { return *byte_stream_; }
  // Nothing more will arrive, or nothing more can be sent.
  bool read_ended() const { return read_ended_; }
  bool write_ended() const { return write_ended_; }
  // Grows whenever bytes move, also within a message.
  std::uint64_t activity() const { return activity_; }

  // Never blocks: what the kernel doesn't take is copied to the backlog.
  void send(Header header, const std::byte* payload);
  std::size_t backlog() const { return backlog_bytes_; }
  void flush();

  // The next message's header, once that has arrived.
  const Header* header();
  // Its payload, once all of that has arrived. With `into`, a large one is read straight to there,
  // and the caller must pass the same place until it is complete, or null to drop it.
  const std::byte* payload(std::byte* into);
  void release();

 private:
  struct Piece {
    os::Memory bytes;
    std::size_t sent, size;
  };

  std::size_t write(os::Bytes first, os::Bytes second);
  std::size_t read(std::byte* into, std::size_t most);
  bool fill(std::size_t needed);

  const std::unique_ptr<ByteStream> byte_stream_;
  bool read_ended_ = false, write_ended_ = false;
  std::uint64_t activity_ = 0;

  std::deque<Piece> backlog_;
  std::size_t backlog_bytes_ = 0;

  // Bytes from `begin_` to `end_` have been read but not released.
  os::Memory buffer_;
  std::size_t capacity_ = 0, begin_ = 0, end_ = 0;
  Header header_;
  bool has_header_ = false;
  std::size_t bypassed_ = 0;  // how much of this payload went straight to the caller
};

}  // namespace coterie::tcp
