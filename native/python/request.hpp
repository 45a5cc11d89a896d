// A call's Python objects: what goes into a task, and what is made of its outcome.
#pragma once

#include "engine/task.hpp"
#include "python/interpreter.hpp"

namespace coterie {

struct PythonRecipe : Recipe {
  // The array to make when the caller gives no `out`. None: there is none, or not yet.
  nb::object dtype;
  std::vector<npy_intp> shape;
  std::size_t result_size = 0;
  // Makes the result of a call whose data didn't simply fill `out`.
  nb::object settle;
  bool always_settles = false;
};

// One part's objects. A null handle stands for None.
struct Piece {
  nb::object recipe, in, out;
  const PythonRecipe* native = nullptr;
  bool out_is_given = false;

  // Points `part` at the arrays, and makes the output if there is none.
  void bind(Part& part);
  nb::object result(Task& task, Part& part);
};

struct Request {
  Piece first;
  std::vector<Piece> rest;
  // finish(*results), if there is one, makes the call's result from those of the parts.
  nb::object finish;
  // Without `finish`: the result is the tensor that `first.out` is a view of.
  bool gives_owner = false;

  // From Python's (parts, finish), each part a (recipe, in, out).
  static Request from_python(nb::handle prepared);
  void bind(Task& task);
  nb::object result(Task& task);
};

}  // namespace coterie
