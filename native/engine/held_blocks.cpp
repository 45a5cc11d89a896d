// In a bundle, each block has twice its length, plus one if its bytes follow. That number takes
// seven bits a byte, lowest first, with the top bit set in all but the last.
#include "engine/held_blocks.hpp"

#include <bit>

#include "kernels/copy.hpp"

namespace coterie {

std::byte* HeldBlocks::place(int index) {
  // Even an empty block needs an address.
  std::byte* const data = memory_.emplace_back(os::allocate(blocks_[index].size + 1)).get();
  blocks_[index].offset = reinterpret_cast<std::uintptr_t>(data);
  return data;
}

void HeldBlocks::pack(int bundle, std::span<const Extent> blocks) {
  std::size_t& size = blocks_[bundle].size = 0;
  for (const Extent block : blocks) {
    size += (std::bit_width(2 * block.size + 1) + 6) / 7 + (block.offset ? block.size : 0);
  }
  std::byte* next = place(bundle);
  for (const Extent block : blocks) {
    std::size_t number = 2 * block.size + (block.offset != 0);
    for (; number >= 0x80; number >>= 7) *next++ = std::byte(number | 0x80);
    *next++ = std::byte(number);
    if (!block.offset) continue;
    copy_bytes(next, reinterpret_cast<const std::byte*>(block.offset), block.size);
    next += block.size;
  }
}

bool HeldBlocks::unpack(int bundle, std::span<const Source> blocks) {
  std::uintptr_t next = blocks_[bundle].offset;
  const std::uintptr_t end = next + blocks_[bundle].size;
  for (const Source& each : blocks) {
    std::size_t number = 0;
    for (unsigned shift = 0, byte = 0x80; byte & 0x80; shift += 7) {
      if (next == end || shift > 63) return false;
      byte = *reinterpret_cast<const std::uint8_t*>(next++);
      number |= std::size_t{byte & 0x7f} << shift;
    }
    const bool is_here = number & 1;
    if (is_here && number / 2 > end - next) return false;
    blocks_[each.block.index] = {is_here ? next : 0, number / 2};
    if (is_here) next += number / 2;
  }
  return next == end;
}

}  // namespace coterie
