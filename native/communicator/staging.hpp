// Contiguous stand-ins for a call's strided arrays.
#pragma once

#include <forward_list>

#include "communicator/array.hpp"

namespace coterie {

// A call this large lets other threads run before it starts.
constexpr std::size_t kLargeCall = 128 << 10;

class Staging {
 public:
  std::byte* scratch(std::size_t size) {
    return areas_.emplace_front(os::allocate(size)).memory.get();
  }
  std::byte* copy_of(const Array& array) {
    std::byte* const copy = scratch(array.size);
    return array.pack(copy), copy;
  }
  // Its elements in C's order.
  std::byte* input(const Array& array) { return array.is_dense() ? array.data : copy_of(array); }
  // Where to write those. `finish` gets them to the array, which must last until then.
  std::byte* output(const Array& array) {
    if (array.is_dense()) [[likely]]
      return array.data;
    std::byte* const memory = scratch(array.size);
    return areas_.front().target = &array, memory;
  }
  void finish() const {
    for (const Area& area : areas_) {
      if (area.target) area.target->unpack(area.memory.get());
    }
  }

 private:
  struct Area {
    explicit Area(os::Memory own) : memory(std::move(own)) {}
    os::Memory memory;
    const Array* target = nullptr;
  };

  std::forward_list<Area> areas_;
};

}  // namespace coterie
