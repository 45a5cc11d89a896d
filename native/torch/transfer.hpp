// The steps of a call, once their tensors are pinned down.
#pragma once

#include "torch/call.hpp"

namespace coterie::backend {

// Its methods are called without the GIL. `start` and `wait` throw what a signal's handler raises.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // If it `blocks`, it is done when this returns. One that was withdrawn can be started again.
  virtual void start(double timeout, bool blocks) = 0;
  virtual bool is_done() = 0;
  // Returns false after `seconds`, unless they are negative.
  virtual bool wait(double seconds) = 0;
  // These three are as in the C interface.
  virtual void hurry() = 0;
  virtual void limit(double seconds) = 0;
  virtual bool withdraw() = 0;
  // Once, when it is done. Throws its first error, or returns the sender of a message.
  virtual int finish() = 0;
};

// For dense tensors on the CPU.
std::unique_ptr<Transfer> transfer_in_core(const Call& call);
// For sparse ones, and those on a GPU.
std::unique_ptr<Transfer> transfer_in_python(const Call& call);

}  // namespace coterie::backend
