#include "kernels/copy.hpp"

#include "kernels/reduction.hpp"

// Sanitizers don't see what assembly reads and writes.
#if defined(__x86_64__) && !defined(COTERIE_SANITIZED)
#define COTERIE_MOVES_STRINGS
#include <cpuid.h>
#endif

namespace coterie {
namespace {

#ifdef COTERIE_MOVES_STRINGS
const bool kHasFastStrings = [] {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && b >> 9 & 1;  // ERMS
}();

// `rep movsb` writes whole lines without fetching them first, which a loop's stores can't. But some
// AMD processors run it five times slower when the target lies just past the source within a page,
// so memcpy either falls into that or avoids the instruction altogether, depending on its age.
bool move_string(std::byte* into, const std::byte* from, std::size_t size) {
  const auto past = reinterpret_cast<std::uintptr_t>(into) - reinterpret_cast<std::uintptr_t>(from);
  if (!kHasFastStrings || size <= 4096 || (past - 1) % 4096 < 256) return false;
  asm volatile("rep movsb" : "+D"(into), "+S"(from), "+c"(size) : : "memory");
  return true;
}
#else
bool move_string(std::byte*, const std::byte*, std::size_t) { return false; }
#endif

}  // namespace

void copy_long(std::byte* into, const std::byte* from, std::size_t size, bool past_cache) {
  if (!past_cache && move_string(into, from, size)) return;
  const Loops& loops = *instruction_sets()[0].loops;
  (past_cache ? loops.stream : loops.copy)(into, from, size);
}

}  // namespace coterie
