// coterie._native.sparse. Python has checked the arguments; the checks here guard memory.
#include <nanobind/stl/vector.h>

#include "kernels/grouping.hpp"
#include "python/arrays.hpp"
#include "python/submodules.hpp"

namespace coterie::sparse {
namespace {

// Less work than this is over before another thread could have taken the GIL.
constexpr std::size_t kManyEntries = 4096, kManyBytes = 128 << 10;

void require(bool condition) {
  if (!condition) throw std::logic_error("the arrays do not fit the rows");
}

Rows rows_of(nb::handle array) {
  const std::span bytes = bytes_of(array);
  require(PyArray_ISSIGNED(as_array(array)) && PyArray_ITEMSIZE(as_array(array)) == 8);
  return {reinterpret_cast<const std::int64_t*>(bytes.data()), bytes.size() / 8};
}

std::size_t width_of(nb::handle object) {
  PyArrayObject* const table = as_array(object);
  require(PyArray_NDIM(table) > 0);
  std::size_t width = PyArray_ITEMSIZE(table);
  for (int axis = 1; axis < PyArray_NDIM(table); ++axis) width *= PyArray_DIM(table, axis);
  return width;
}

Reduction reduction_of(const nb::tuple& kernel) {
  return {static_cast<Type>(nb::cast<int>(kernel[0])), static_cast<Op>(nb::cast<int>(kernel[1])),
          nb::cast<int>(kernel[2])};
}

bool is_long_work(std::size_t entries, std::size_t width) {
  return entries >= kManyEntries || entries * width >= kManyBytes;
}

bool are_within(nb::handle array, std::uint64_t height) {
  bool outside = false;
  for (const std::uint64_t row : rows_of(array)) outside |= row >= height;
  return !outside;
}

// Whether these need no converting, and make up valid SparseRows of one of NumPy's number types.
bool are_plain(nb::handle rows, nb::handle values, nb::handle height) {
  if (!PyArray_CheckExact(rows.ptr()) || !PyArray_CheckExact(values.ptr()) ||
      !PyLong_CheckExact(height.ptr()))
    return false;
  PyArrayObject *const numbers = as_array(rows), *const table = as_array(values);
  const int type = PyArray_TYPE(table);
  const bool adds = PyArray_ISNUMBER(table) && type != NPY_BOOL && type != NPY_LONGDOUBLE &&
                    type != NPY_CLONGDOUBLE;
  int overflow;
  const std::int64_t limit = PyLong_AsLongLongAndOverflow(height.ptr(), &overflow);
  return adds && limit >= 0 && PyArray_ISCARRAY_RO(numbers) && PyArray_ISCARRAY_RO(table) &&
         PyArray_TYPE(numbers) == NPY_INT64 && PyArray_NDIM(numbers) == 1 &&
         PyArray_NDIM(table) > 0 && PyArray_DIM(numbers, 0) == PyArray_DIM(table, 0) &&
         are_within(rows, limit);
}

void construct(Grouping* self, const std::vector<nb::object>& arrays) {
  std::vector<Rows> lists;
  Gil gil;
  std::size_t entries = 0;
  for (nb::handle array : arrays) entries += lists.emplace_back(rows_of(array)).size();
  if (is_long_work(entries, 0)) gil.drop();
  new (self) Grouping(lists);
}

nb::object numbers(const Grouping& self, void (Grouping::*write)(std::int64_t*) const,
                   npy_intp length) {
  nb::object array = checked(PyArray_SimpleNew(1, &length, NPY_INT64));
  (self.*write)(static_cast<std::int64_t*>(PyArray_DATA(as_array(array))));
  return array;
}

void write_sums(const Grouping& self, nb::tuple kernel, const std::vector<nb::object>& arrays,
                const std::vector<std::uint64_t>& paths, nb::handle zero, std::uint64_t first,
                nb::handle out) {
  const Reduction reduction = reduction_of(kernel);
  const std::span target = bytes_of(out, true);
  if (target.empty()) return;
  const std::size_t width = width_of(out);
  require(arrays.size() == self.lengths().size() && paths.size() == arrays.size());
  require(zero.is_none() || bytes_of(zero).size() == width);
  std::vector<Addend> addends;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    require(bytes_of(arrays[i]).size() == self.lengths()[i] * width);
    addends.push_back({bytes_of(arrays[i]).data(), paths[i]});
  }
  const std::byte* const nothing = zero.is_none() ? nullptr : bytes_of(zero).data();
  Gil gil;
  if (is_long_work(self.entries(), width)) gil.drop();
  self.write_sums(reduction, addends, width, nothing, first, target);
}

nb::object packed(const Grouping& self, nb::tuple kernel, nb::handle values) {
  const Reduction reduction = reduction_of(kernel);
  const std::span given = bytes_of(values);
  const std::size_t width = width_of(values), count = self.groups();
  require(self.lengths().size() == 1 && given.size() == self.entries() * width);
  const npy_intp size = round_up(count * (8 + width), 8);
  nb::object block = checked(PyArray_SimpleNew(1, &size, NPY_UINT8));
  std::byte *const sums = data_of(block), *const rows = sums + size - 8 * count;
  std::fill(sums + count * width, rows, std::byte{0});
  const Addend addend{given.data(), 0};
  Gil gil;
  if (is_long_work(self.entries(), width)) gil.drop();
  self.write_rows(reinterpret_cast<std::int64_t*>(rows));
  if (self.was_merged()) {
    std::ranges::copy(given, sums);
  } else {
    self.write_sums(reduction, {&addend, 1}, width, nullptr, 0, {sums, count * width});
  }
  gil.take();
  return block;
}

nb::object sum_packed(nb::tuple kernel, nb::list blocks, nb::tuple leaves, nb::handle zero) {
  const Reduction reduction = reduction_of(kernel);
  const std::byte* const nothing = bytes_of(zero).data();
  const std::size_t width = width_of(zero);
  std::vector<Rows> lists;
  std::vector<Addend> addends;
  std::size_t entries = 0;
  for (const nb::handle leaf : leaves) {
    const std::span block = bytes_of(blocks[nb::cast<int>(leaf[0])]);
    const std::size_t count = block.size() / (8 + width);
    if (block.size() != round_up(count * (8 + width), 8)) return nb::none();
    lists.emplace_back(reinterpret_cast<const std::int64_t*>(block.last(8 * count).data()), count);
    addends.push_back({block.data(), nb::cast<std::uint64_t>(leaf[1])});
    entries += count;
  }
  Gil gil;
  if (is_long_work(entries, 0)) gil.drop();
  const Grouping grouping(lists);
  gil.take();

  PyArrayObject* const like = as_array(zero);
  std::vector<npy_intp> shape(PyArray_DIMS(like), PyArray_DIMS(like) + PyArray_NDIM(like));
  shape[0] = grouping.groups();
  Py_INCREF(PyArray_DESCR(like));
  const nb::object values =
      checked(PyArray_SimpleNewFromDescr(shape.size(), shape.data(), PyArray_DESCR(like)));
  const std::span sums = bytes_of(values);
  if (is_long_work(entries, width)) gil.drop();
  grouping.write_sums(reduction, addends, width, lists.size() > 1 ? nothing : nullptr, 0, sums);
  gil.take();
  return nb::make_tuple(numbers(grouping, &Grouping::write_rows, shape[0]), values);
}

const Submodule sparse("sparse", [](nb::module_& module) {
  module.def("are_within", are_within);
  module.def("are_plain", are_plain, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("sum_packed", sum_packed);
  nb::class_<Grouping>(module, "Grouping")
      .def("packed", packed)
      .def("__init__", construct)
      .def("__len__", &Grouping::groups)
      .def("was_merged", &Grouping::was_merged)
      .def("rows",
           [](const Grouping& self) { return numbers(self, &Grouping::write_rows, self.groups()); })
      .def("groups",
           [](const Grouping& self) {
             return numbers(self, &Grouping::write_groups, self.entries());
           })
      .def("write_sums", write_sums, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg());
});

}  // namespace
}  // namespace coterie::sparse
