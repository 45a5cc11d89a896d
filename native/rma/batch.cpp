#include "rma/batch.hpp"

namespace coterie::rma {
namespace {

bool fits(std::int64_t offset, std::int64_t length, std::int64_t whole) {
  return offset >= 0 && offset <= whole && length <= whole - offset;
}

std::string outside(std::int64_t offset, std::int64_t length, const std::string& what,
                    std::int64_t whole) {
  return "is out of range: it has length " + std::to_string(length) + " at offset " +
         std::to_string(offset) + " of " + what + ", which has " + std::to_string(whole) +
         " elements";
}

}  // namespace

std::size_t Batch::validate(const Memory& memory, int member, std::int64_t length,
                            bool is_own) const {
  const std::size_t item = memory.item();
  std::size_t index = 0, bytes = 0;
  const auto refuse = [&](const std::string& why) {
    throw std::invalid_argument("descriptor " + std::to_string(index) + " " + why +
                                ". Nothing was transferred.");
  };
  for (const Descriptor& each : descriptors) {
    if (!each.is_transfer()) continue;
    const std::span<std::byte> array = arrays[each.array].bytes;
    const std::int64_t elements = array.size() / item;
    if (each.length < 0) refuse("has a negative length, " + std::to_string(each.length));
    if (!fits(each.remote, each.length, length)) {
      refuse(outside(each.remote, each.length, "the window of rank " + std::to_string(member),
                     length));
    }
    if (!fits(each.local, is_atomic(each.verb) ? 3 : each.length, elements)) {
      refuse(outside(each.local, each.length, "the local array", elements));
    }
    const std::size_t size = each.length * item;
    if (is_own && size && memory.overlaps(each.remote * item, &array[each.local * item], size)) {
      refuse("has a source and a destination that overlap; use a copy of the array");
    }
    ++index, bytes += size;
  }
  return bytes;
}

}  // namespace coterie::rma
