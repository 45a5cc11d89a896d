#include "os/biased_lock.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/os.hpp"

namespace coterie::os {
namespace {

long membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0); }

}  // namespace

void BiasedLock::exchange(const void* self) {
  while (is_held_.exchange(true, std::memory_order_acquire)) yield();
  if (!std::exchange(was_used_, true)) {
    const long commands = membarrier(MEMBARRIER_CMD_QUERY);
    if (commands > 0 && commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED) owner_ = self;
  } else if (owner_.load(std::memory_order_relaxed)) {
    revoke();
  }
  taken_ = &is_held_;
}

// After the barrier, the owner either shows as inside, or will see that it is the owner no more.
// Registering takes milliseconds, so it is left to the programs that get here.
void BiasedLock::revoke() {
  owner_ = nullptr;
  if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) != 0 ||
      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0) {
    usleep(20'000);  // A filter has come since the query. A timer's interrupt fences a core too.
  }
  while (owner_is_inside_.load(std::memory_order_acquire)) yield();
}

}  // namespace coterie::os
