// What a rank asks of one target's window, before it is cut into requests.
#pragma once

#include "rma/endpoint.hpp"
#include "rma/memory.hpp"

namespace coterie::rma {

// Offsets and lengths count elements.
struct Descriptor {
  Verb verb;
  Op op;
  bool is_fence;
  std::uint32_t array;
  std::int64_t local, remote, length;  // `remote` is a notification's tag

  bool is_transfer() const { return !is_fence && verb != Verb::kNotify; }
  bool is_empty() const { return is_transfer() && length == 0; }
};

struct Batch {
  struct Array {
    std::span<std::byte> bytes;
    bool written;
  };

  // Throws std::invalid_argument for the first descriptor that doesn't fit. `length` is that of the
  // target's window, and `is_own` says that this is `memory`. Returns how many bytes move.
  std::size_t validate(const Memory& memory, int member, std::int64_t length, bool is_own) const;

  std::vector<Array> arrays;
  std::vector<Descriptor> descriptors;
};

class FlowControl;

// One submission of a batch.
struct Transfer : Operation {
  using Operation::Operation;

  std::shared_ptr<const Batch> batch;
  std::vector<std::shared_ptr<const void>> pins;  // by array, until it is done
  FlowControl* flow_control = nullptr;
  std::uint64_t last = 0;  // the number of its last request, counted over both queues
};

}  // namespace coterie::rma
