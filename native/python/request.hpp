// A call's Python objects: what goes into a task, and what is made of its outcome.
#pragma once

#include "engine/task.hpp"
#include "python/arrays.hpp"
#include "python/tensors.hpp"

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
  nb::object arrived;  // the part's own memory, once it has been made an array

  // Points `part` at the arrays, and makes the output if there is none.
  [[gnu::always_inline]] void bind(Part& part) {
    part.recipe = native;
    out_is_given = out.is_valid();
    if (!out && native->dtype) make_output();
    part.out = out ? data_of(out) : nullptr;
    part.out_size = out ? size_of(out) : 0;
    part.scattered.clear();
    const bool is_array = in && !PyList_Check(in.ptr());
    part.in = is_array ? data_of(in) : nullptr;
    part.in_size = !is_array ? 0 : in.is(out) ? part.out_size : size_of(in);
    if (in && !is_array) [[unlikely]]
      bind_blocks(part);
  }
  [[gnu::always_inline]] nb::object result(nb::handle group, Task& task, Part& part) {
    if (part.own || arrived || task.unfit || native->always_settles) [[unlikely]]
      return settle(group, task, part);
    return out ? out : nb::none();
  }

  // Where the bytes of a receive are.
  const std::byte* received(const Part& part) const {
    return arrived ? data_of(arrived) : part.own ? part.own.get() : part.out;
  }

  void make_output();
  void bind_blocks(Part& part) const;
  [[gnu::noinline]] nb::object settle(nb::handle group, Task& task, Part& part);
};

struct Request {
  Piece first;
  std::vector<Piece> rest;
  // finish(*results), if there is one, makes the call's result from those of the parts.
  nb::object finish;
  // Without `finish`: the result is the tensor that `first.out` is a view of.
  bool gives_owner = false;
  nb::object holds;

  // From Python's (parts, finish), each part a (recipe, in, out).
  static Request from_python(nb::handle prepared);
  // Keeps the arrays from being resized or closed. A call that never lets other Python code run
  // is spared the cost.
  void hold() noexcept;
  [[gnu::always_inline]] void bind(Task& task) {
    if (!rest.empty() || task.parts.size() != 1) [[unlikely]]
      bind_rest(task);
    task.lead = first.native;
    first.bind(task.parts[0]);
  }
  // It can be asked for again if it throws, unless the task `is_reused` by the group's next call.
  [[gnu::always_inline]] nb::object result(nb::handle group, Task& task, bool is_reused) {
    if (finish) [[unlikely]]
      return is_reused ? detach_and_finish(group, task) : call_finish(group, task);
    nb::object result = first.result(group, task, task.parts[0]);
    if (gives_owner && result.is(first.out)) return owner_of(result);
    return result;
  }

 private:
  [[gnu::noinline]] void bind_rest(Task& task);
  [[gnu::noinline]] nb::object detach_and_finish(nb::handle group, Task& task);
  [[gnu::noinline]] nb::object call_finish(nb::handle group, Task& task);
};

}  // namespace coterie
