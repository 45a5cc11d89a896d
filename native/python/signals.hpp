// A signal's handler can raise anywhere in a call. The call then must not have happened, or must
// break its group, so each looks for signals at the last moment at which it can still see to that.
#pragma once

#include "python/interpreter.hpp"

namespace coterie {

// What a signal's handler raised.
struct Interruption : nb::python_error {
  Interruption() = default;
  explicit Interruption(nb::python_error&& error) : nb::python_error(std::move(error)) {}
};

// Runs the handlers of the signals that have come.
inline void heed_signals() {
  if (PyErr_CheckSignals() < 0) [[unlikely]]
    throw Interruption();
}

// Whether an error that came out of Python code is no fault of that code, as with Ctrl-C.
// Python code decides that, so this throws if a signal comes meanwhile.
bool is_interruption(const std::exception& error);

// For a catch block, before it throws on.
template <class Undo>
void if_interrupted(const std::exception& error, Undo undo) {
  try {
    if (!is_interruption(error)) return;
  } catch (const Interruption&) {
    undo();
    throw;
  }
  undo();
}

// Only that thread runs handlers.
bool is_main_thread();

// Destroys `thing` once the call has returned to Python. Freeing large arrays takes milliseconds,
// in which a signal would cost the caller its result.
template <class Thing>
void destroy_after_return(Thing thing) {
  const auto destroy = [](void* pointer) { return delete static_cast<Thing*>(pointer), 0; };
  Thing* const kept = new Thing(std::move(thing));
  if (Py_AddPendingCall(destroy, kept) < 0) destroy(kept);
}

}  // namespace coterie
