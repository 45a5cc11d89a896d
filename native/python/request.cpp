#include "python/request.hpp"

#include <algorithm>

#include "python/allocator.hpp"

namespace coterie {
namespace {

// Python has checked the arguments. These checks keep a fault there from reaching memory.
void require(bool condition) {
  if (!condition) throw std::logic_error("a prepared call does not fit its arrays");
}

bool is_dense(nb::handle object) {
  return PyArray_Check(object.ptr()) && PyArray_ISCARRAY_RO(as_array(object));
}

bool fits(const std::vector<Extent>& blocks, std::size_t size) {
  return std::ranges::all_of(blocks, [&](Extent each) { return each.offset + each.size <= size; });
}

Piece piece_from(nb::handle part) {
  const auto unless_none = [](nb::object each) { return each.is_none() ? nb::object() : each; };
  Piece piece{part[0], unless_none(part[1]), unless_none(part[2])};
  const PythonRecipe& recipe = *(piece.native = nb::cast<const PythonRecipe*>(piece.recipe));
  if (piece.in && PyList_Check(piece.in.ptr())) {
    require(nb::len(piece.in) == recipe.blocks[kIn].size());
    for (nb::handle block : piece.in) require(is_dense(block));
  } else {
    require(!piece.in || is_dense(piece.in));
    require(fits(recipe.blocks[kIn], piece.in ? size_of(piece.in) : 0));
  }
  if (piece.out) {
    require(is_dense(piece.out) && PyArray_ISWRITEABLE(as_array(piece.out)));
    require(fits(recipe.blocks[kOut], size_of(piece.out)));
  }
  return piece;
}

nb::list to_python(const std::vector<Extent>& blocks) {
  nb::list list;
  for (const Extent& block : blocks) list.append(nb::make_tuple(block.offset, block.size));
  return list;
}

}  // namespace

void Piece::make_output() {
  std::optional<RecyclingResults> recycling;
  if (native->result_size >= kLeastRecycledResult) [[unlikely]]
    recycling.emplace();
  out = checked(PyArray_NewFromDescr(
      &PyArray_Type, reinterpret_cast<PyArray_Descr*>(native->dtype.inc_ref().ptr()),
      native->shape.size(), native->shape.data(), nullptr, nullptr, 0, nullptr));
}

void Piece::bind_blocks(Part& part) const {
  for (nb::handle block : in) {
    part.scattered.push_back({reinterpret_cast<std::uintptr_t>(data_of(block)), size_of(block)});
  }
}

nb::object Piece::settle(nb::handle group, Task& task, Part& part) {
  Untraced untraced;
  untraced.begin();
  if (part.own) {
    arrived =
        byte_array(part.own.release(), part.size, [](void* own) noexcept { os::Free()(own); });
  }
  const nb::object data = arrived ? arrived : nb::none();
  nb::list forms;
  if (native->action != Recipe::Action::kCollective) {
    forms.append(nb::bytes(part.forms.data(), part.forms.size()));
  } else {
    for (const Extent& each : part.form_blocks) {
      forms.append(nb::bytes(part.forms.data() + each.offset, each.size));
    }
  }
  // If the data isn't in an array of its own, it is in `out`, whoever made that.
  const bool uses_out = out && (out_is_given || data.is_none());
  return native->settle(uses_out ? out : nb::none(), data, to_python(part.blocks), forms,
                        task.member, task.tag, group);
}

Request Request::from_python(nb::handle prepared) {
  Request request;
  if (!PyTuple_Check(prepared.ptr())) {  // a function that makes the call itself
    request.finish = nb::borrow(prepared);
    return request;
  }
  for (nb::handle part : nb::object(prepared[0])) {
    (request.first.native ? request.rest.emplace_back() : request.first) = piece_from(part);
  }
  require(request.first.native);
  if (nb::object finish = prepared[1]; !finish.is_none()) request.finish = finish;
  return request;
}

void Request::hold() noexcept try {
  if (holds) return;
  nb::list arrays;
  const auto add = [&](const Piece& piece) {
    if (piece.in) arrays.append(piece.in);
    if (piece.out && !piece.out.is(piece.in)) arrays.append(piece.out);
  };
  add(first), std::ranges::for_each(rest, add);
  holds = hold_memory(arrays);
} catch (const std::exception&) {
  // The call has begun, and is right as long as the program leaves its arrays alone.
}

void Request::bind_rest(Task& task) {
  task.parts.resize(1 + rest.size());
  for (std::size_t i = 0; i < rest.size(); ++i) rest[i].bind(task.parts[i + 1]);
}

nb::object Request::detach_and_finish(nb::handle group, Task& task) {
  // Python code that runs from here on may make the group's next call, and so reuse its task.
  Task own;
  own.parts = std::exchange(task.parts, std::vector<Part>(1));
  own.member = task.member, own.tag = task.tag, own.unfit = task.unfit;
  return call_finish(group, own);
}

nb::object Request::call_finish(nb::handle group, Task& task) {
  Untraced untraced;
  untraced.begin();
  nb::list results;
  results.append(first.result(group, task, task.parts[0]));
  for (std::size_t i = 0; i < rest.size(); ++i)
    results.append(rest[i].result(group, task, task.parts[i + 1]));
  return finish(*results);
}

}  // namespace coterie
