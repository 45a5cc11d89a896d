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

void construct(Grouping* self, const std::vector<nb::object>& arrays) {
  std::vector<Rows> lists;
  Gil gil;
  std::size_t entries = 0;
  for (nb::handle array : arrays) {
    const std::span bytes = bytes_of(array);
    require(PyArray_ISSIGNED(as_array(array)) && PyArray_ITEMSIZE(as_array(array)) == 8);
    lists.emplace_back(reinterpret_cast<const std::int64_t*>(bytes.data()), bytes.size() / 8);
    entries += lists.back().size();
  }
  if (entries >= kManyEntries) gil.drop();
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
  const Reduction reduction(static_cast<Type>(nb::cast<int>(kernel[0])),
                            static_cast<Op>(nb::cast<int>(kernel[1])), nb::cast<int>(kernel[2]));
  const std::span target = bytes_of(out, true);
  if (target.empty()) return;
  require(PyArray_NDIM(as_array(out)) > 0);
  const std::size_t width = target.size() / PyArray_DIM(as_array(out), 0);
  require(arrays.size() == self.lengths().size() && paths.size() == arrays.size());
  require(zero.is_none() || bytes_of(zero).size() == width);
  std::vector<Addend> addends;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    require(bytes_of(arrays[i]).size() == self.lengths()[i] * width);
    addends.push_back({bytes_of(arrays[i]).data(), paths[i]});
  }
  const std::byte* const nothing = zero.is_none() ? nullptr : bytes_of(zero).data();
  Gil gil;
  if (self.entries() >= kManyEntries || self.entries() * width >= kManyBytes) gil.drop();
  self.write_sums(reduction, addends, width, nothing, first, target);
}

const Submodule sparse("sparse", [](nb::module_& module) {
  nb::class_<Grouping>(module, "Grouping")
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
