// A byte stream made of a queue pair and two rings of bytes, which are registered once.
//
// The writer copies bytes to its ring and writes them to the same place in the reader's, with their
// count as the word. The reader copies them out, and now and then sends a word that gives credit
// for the bytes and for the writes. So neither the ring nor any queue can overflow: a writer
// without credit is told that nothing was written, as by a full socket.
//
// A queue pair doesn't notice that the other end is gone. So the socket on which the RDMA stream
// was agreed stays open, and its end is the RDMA stream's.
#pragma once

#include "transport/byte_stream.hpp"
#include "transport/verbs/buffer.hpp"

namespace coterie::verbs {

class RdmaStream final : public ByteStream {
 public:
  static constexpr std::size_t kLeastRing = 4 << 10, kMostRing = 1 << 20;

  // What the other end must know. It travels as it is.
  struct End {
    Address address;
    std::uint64_t inbox, scratch;
    std::uint32_t key, ring;
  };

  // `ring` is a power of two. The smaller of the two ends' is used.
  RdmaStream(Device& device, std::size_t ring);
  End end() const;
  // Blocks, as QueuePair::connect does.
  void connect(const End& other, const KeepTrying& keep_trying);
  // Writes to the other end unseen. It is answered once `delivered`, unless there is a `fault`.
  void probe();
  const std::optional<Fault>& fault() const { return pair_->fault(); }
  void keep(os::Fd socket) { socket_ = std::move(socket); }

  os::Transfer write(os::Bytes first, os::Bytes second) override;
  os::Transfer read(std::span<std::byte> into) override;
  bool delivered() override;
  bool is_fragile() const override { return true; }
  void watch(os::Poller& poller, unsigned interest, std::uint64_t tag) override;
  std::string_view trouble() const override { return trouble_; }

 private:
  // Bytes, and the writes that carry them.
  struct Count {
    std::uint64_t bytes = 0, writes = 0;
  };

  std::size_t room() const;
  bool has_slot() const { return posted_ - completed_ < slots_; }
  void post(Work work);
  bool poll();
  void give_credit();
  void look_around();
  void read_socket();

  // The queue pair ends before the memory that it may touch, and the socket before that: the other
  // end then takes the silence for a hang-up and not for a fault.
  Buffer buffer_;
  std::byte *const outbox_, *const inbox_, *const scratch_;
  const std::unique_ptr<QueuePair> pair_;
  os::Fd socket_;

  std::size_t ring_;
  const std::size_t slots_;
  End other_{};
  // Requests, numbered from 1. `awaited_` is the latest that is more than a credit.
  std::uint64_t posted_ = 0, signalled_ = 0, completed_ = 0, awaited_ = 0;
  Count sent_, credited_;    // to the other end
  Count arrived_, repaid_;   // from it
  std::uint64_t taken_ = 0;  // bytes that were read

  bool ended_ = false;
  std::string trouble_;
  Nanos next_look_ = 0, quiet_since_ = 0;
};

}  // namespace coterie::verbs
