// Keeps memory that belongs to another library's object. torch's `resize_` and `share_memory_` put
// new memory into a storage and free the old, whoever refers to that storage. So while memory is
// held, its deleter is replaced by one that leaves the freeing to the last hold.
#pragma once

#include <cstddef>

namespace coterie::os {

using Deleter = void (*)(void* context);
// Gives `owner` the deleter `desired`, if it still has `context` and `expected`.
using SwapDeleter = void (*)(void* owner, void* context, Deleter expected, Deleter desired);

// It is all zeros at first, and must not move while it holds anything.
struct Hold {
  // `deleter(context)` is how `owner` would now free its memory. The owner must outlive the hold.
  void take(void* owner, void* context, Deleter deleter, SwapDeleter swap);
  void release();

  void *owner, *context;
  SwapDeleter swap;
  std::size_t kind;  // of deleter
  bool is_freed;
  Hold *next, **link;
};

}  // namespace coterie::os
