// A call's arguments, by what they stand for. Those that are not plain go to
// coterie/_arrays/checks.py, which converts them or says what is wrong.
#pragma once

#include "communicator/call.hpp"
#include "python/interpreter.hpp"

namespace coterie {

enum Slot : std::uint8_t {
  kInput,
  kOp,
  kOutput,
  kPeer,
  kCounts,  // or an exchange's sources
  kLayout,
  kFlag,  // exclusive, periodic, synchronous or poll
  kAxis,
  kConcatAxis,
  kWithCounts,  // or with the source
  kWithTag,
  kNumber,  // a tag, or the distance of a shift
  kTimeout,
  kAsync,
  kSlots,
};

// The slot of a parameter, or kSlots.
Slot slot_named(PyObject* name);

// Null where none was given.
struct Arguments : std::array<PyObject*, kSlots> {
  // One by one, or the compiler would use a string instruction that is slow to start.
  Arguments() {
    [this]<std::size_t... kAll>(std::index_sequence<kAll...>) {
      (((*this)[kAll] = nullptr), ...);
    }(std::make_index_sequence<kSlots>());
  }

  bool is_none(Slot slot) const { return !(*this)[slot] || (*this)[slot] == Py_None; }
  // Each has the default that most calls do.
  ReduceOp op() const;
  bool flag(Slot slot, const char* name) const;
  int rank(const char* name, int size) const;
  int axis(Slot slot, const char* name, int ndim) const;
  std::int64_t integer(const char* name, std::int64_t otherwise) const;
  // `length` is that of the axis, if this rank knows it.
  void counts(SmallVector<std::int64_t, 4>& into, int size,
              std::optional<std::int64_t> length) const;
  // The same where they are the ranks' own lengths, and have been given.
  void lengths(SmallVector<std::int64_t, 4>& into, int size) const;
};

// One of Python's or NumPy's integers, if it fits.
std::optional<std::int64_t> plain_integer(PyObject* value);
// A list, a tuple or a vector of such, if none is negative.
bool plain_integers(PyObject* values, SmallVector<std::int64_t, 4>& into);
// Distinct ranks, from any iterable.
void read_ranks(PyObject* values, const char* name, int size, SmallVector<int, 4>& into);
// A list with an entry for each rank.
nb::object by_rank(PyObject* values, const char* name, int size);

// Seconds as a Python caller gives them. Raises TypeError or ValueError.
Nanos parse_timeout(PyObject* seconds);

}  // namespace coterie
