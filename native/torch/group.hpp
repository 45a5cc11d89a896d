// The coterie.Group behind a backend: its communicator, and the Python that words its errors.
#pragma once

#include <chrono>

#include "torch/interpreter.hpp"

namespace coterie::backend {

using Clock = std::chrono::steady_clock;
constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

class Group {
 public:
  // `delegate` is a Delegate of coterie/torch/_backend/delegate.py.
  Group(Object its_delegate, coterie_communicator* borrowed);
  Group(const Group&) = delete;
  ~Group() { core->free_copy(communicator); }

  PyObject* object() const { return object_.get(); }
  bool is_inherited() const { return core->is_inherited(communicator); }
  // Before any lock is taken, since the thread that held it may not be in this process.
  void refuse_if_inherited() const;
  // Throws what a signal's handler raises. It takes the GIL only on the thread that runs them.
  void heed_signals() const;

  [[noreturn]] void throw_error_of(coterie_request* failed) const;
  // Throws the error that a method of the delegate makes.
  [[noreturn]] void throw_from(const char* method, const char* format = "()",
                               auto... values) const {
    const WithGil gil;
    throw_object(delegate.call(method, format, values...));
  }
  // Throws any error as the program is to get it: a new one each time, and a DistBackendError.
  [[noreturn]] void raise(const std::exception_ptr& error) const;
  // The same for a future. Were it to keep the exception itself, that would keep the frames that it
  // has passed, and the collector can't see a cycle through C++.
  std::exception_ptr for_future(const std::exception_ptr& error) const noexcept;
  // Whether it comes from a signal's handler.
  bool is_interruption(const std::exception_ptr& error) const;
  // For an error that the program may never see.
  void log(const std::exception_ptr& error, bool is_in_future) const noexcept;

  const Object delegate;
  coterie_communicator* const communicator;
  const int rank, size;
  const bool needs_signatures;

 private:
  [[noreturn]] static void throw_object(const Object& error);

  const Object object_;
};

}  // namespace coterie::backend
