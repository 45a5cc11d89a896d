// A lock for a few instructions on the path of every call.
//
// An atomic exchange would wait for the call's last stores to reach the other ranks' cores. Most
// programs make all calls on one thread, so the first thread to take the lock does so with plain
// stores. When a second one comes, it has the kernel fence the first, and from then on all
// exchange.
#pragma once

#include <atomic>

namespace coterie::os {

class BiasedLock {
 public:
  void lock() {
    const void* const self = thread_identity();
    if (owner_.load(std::memory_order_relaxed) == self) [[likely]] {
      owner_is_inside_.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);  // the other half is in `revoke`
      if (owner_.load(std::memory_order_relaxed) == self) [[likely]]
        return void(taken_ = &owner_is_inside_);
      owner_is_inside_.store(false, std::memory_order_release);
    }
    exchange(self);
  }
  void unlock() { taken_->store(false, std::memory_order_release); }

 private:
  // The address of this thread's control block. A thread_local would cost a call in a library.
  static const void* thread_identity() {
#if defined(__x86_64__)
    const void* block;
    asm("mov %%fs:0, %0" : "=r"(block));
    return block;
#else
    return __builtin_thread_pointer();
#endif
  }
  [[gnu::noinline]] void exchange(const void* self);
  void revoke();

  std::atomic<const void*> owner_ = nullptr;
  std::atomic<bool> owner_is_inside_ = false, is_held_ = false;
  bool was_used_ = false;
  std::atomic<bool>* taken_ = nullptr;  // whichever of the two flags the holder has set
};

}  // namespace coterie::os
