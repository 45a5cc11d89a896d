// Turns the plans and recipes that Python writes into their native form.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/request.hpp"

namespace coterie {
namespace {

struct PlanHandle {
  std::shared_ptr<const Plan> plan;
};

template <class T>
T field(nb::handle object, const char* name) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(nb::cast<int>(nb::int_(object.attr(name))));
  } else {
    return nb::cast<T>(object.attr(name));
  }
}

std::string bytes_field(nb::handle object, const char* name) {
  const auto value = field<nb::bytes>(object, name);
  return {value.c_str(), value.size()};
}

Block block_from(nb::handle block) {
  if (block.is_none()) return {kIn, -1};
  return {field<Buffer>(block, "buffer"), field<int>(block, "number")};
}

Plan plan_from(nb::iterable steps, std::size_t stride, bool is_swap) {
  Plan plan;
  for (nb::handle each : steps) {
    Step step{field<Step::Verb>(each, "verb"), field<std::size_t>(each, "stage") * stride,
              block_from(each.attr("block")), field<bool>(each, "writes"),
              field<bool>(each, "partial")};
    step.to = field<std::vector<int>>(each, "to");
    for (nb::handle source : each.attr("sources")) {
      step.sources.push_back({field<int>(source, "rank"), block_from(source.attr("block")),
                              field<bool>(source, "partial"), field<bool>(source, "keep")});
    }
    plan.steps.push_back(std::move(step));
  }
  plan.is_swap = is_swap;
  return plan;
}

std::shared_ptr<const Plan> plan_field(nb::handle draft, const char* name) {
  const nb::object plan = draft.attr(name);
  return plan.is_none() ? nullptr : nb::cast<PlanHandle&>(plan).plan;
}

std::vector<Extent> end_to_end(nb::object sizes) {
  std::vector<Extent> blocks;
  std::size_t offset = 0;
  for (const std::size_t size : nb::cast<std::vector<std::size_t>>(sizes)) {
    blocks.push_back({std::exchange(offset, offset + size), size});
  }
  return blocks;
}

// coterie/_calls/recipe.py describes the fields.
PythonRecipe recipe_from(nb::handle draft) {
  PythonRecipe recipe;
  recipe.action = field<Recipe::Action>(draft, "action");
  recipe.stats = field<int>(draft, "tally");
  if (recipe.stats < 0 || recipe.stats >= Recipe::kTallies) throw nb::value_error("no such stats");
  recipe.text = field<std::string>(draft, "text");
  recipe.forms = bytes_field(draft, "forms");
  recipe.expected_form = bytes_field(draft, "expected_form");
  recipe.signature = field<std::uint64_t>(draft, "signature");
  recipe.form = field<std::uint32_t>(draft, "form");
  recipe.number_flags = field<std::uint32_t>(draft, "number_flags");
  recipe.plan = plan_field(draft, "plan");
  recipe.shared_plan = plan_field(draft, "shared_plan");
  if (const nb::object reduction = draft.attr("reduction"); !reduction.is_none()) {
    recipe.reduction = Reduction(field<Type>(reduction, "type"), field<Op>(reduction, "op"),
                                 field<int>(reduction, "divisor"));
  }
  const nb::object chunking = draft.attr("chunking");
  recipe.least_chunk = field<std::size_t>(chunking, "least");
  recipe.most_chunk = field<std::size_t>(chunking, "most");
  recipe.pieces = field<std::size_t>(chunking, "pieces");
  const nb::object sizes = draft.attr("block_sizes");
  for (int buffer = 0; buffer < kBuffers; ++buffer)
    recipe.blocks[buffer] = end_to_end(sizes[buffer]);
  recipe.shared_blocks = end_to_end(draft.attr("shared_sizes"));
  recipe.learns = field<int>(draft, "learned") > 0;
  recipe.loose = field<bool>(draft, "loose");
  recipe.spacing = field<std::size_t>(draft, "spacing");
  recipe.balanced = field<bool>(draft, "balanced");
  recipe.aliasing = field<Aliasing>(draft, "aliasing");
  recipe.member = field<int>(draft, "peer");
  recipe.any_tag = draft.attr("tag").is_none();
  if (!recipe.any_tag) recipe.tag = field<std::int64_t>(draft, "tag");
  if (const nb::object result = draft.attr("result"); !result.is_none()) {
    recipe.shape = nb::cast<std::vector<npy_intp>>(result[0]);
    recipe.dtype = result[1];
    if (!PyArray_DescrCheck(recipe.dtype.ptr())) throw nb::type_error("not a dtype");
    recipe.result_size = field<std::size_t>(recipe.dtype, "itemsize");
    for (const npy_intp length : recipe.shape) recipe.result_size *= length;
  }
  recipe.settle = draft.attr("settle");
  recipe.always_settles = field<bool>(draft, "always_settles");
  return recipe;
}

// For testing each instruction set's loops, and not only the best that this processor has.
void reduce_with(const std::string& set, nb::handle reduction, nb::list arrays, nb::handle out) {
  const auto found = std::ranges::find(instruction_sets(), set, &InstructionSet::name);
  if (found == instruction_sets().end()) throw nb::value_error("no such instruction set here");
  const auto data = [&](nb::handle array) {
    if (!PyArray_Check(array.ptr()) || !PyArray_ISCARRAY(as_array(array)) ||
        PyArray_NBYTES(as_array(array)) != PyArray_NBYTES(as_array(out))) {
      throw nb::value_error("the arrays must be contiguous and of one size");
    }
    return static_cast<std::byte*>(PyArray_DATA(as_array(array)));
  };
  std::byte* const outputs[] = {data(out)};
  std::vector<Operand> operands;
  for (nb::handle array : arrays) operands.push_back({data(array), false});
  Reduction(field<Type>(reduction, "type"), field<Op>(reduction, "op"),
            field<int>(reduction, "divisor"), *found->loops)
      .reduce(operands, outputs, PyArray_NBYTES(as_array(out)), false);
}

}  // namespace

void bind_recipes(nb::module_& module) {
  nb::class_<PlanHandle>(module, "Plan")
      .def("__init__", [](PlanHandle* self, nb::iterable steps, std::size_t stride, bool is_swap) {
        new (self) PlanHandle{std::make_shared<Plan>(plan_from(steps, stride, is_swap))};
      });
  nb::class_<PythonRecipe>(module, "Recipe")
      .def("__init__", [](PythonRecipe* self, nb::handle draft) {
        new (self) PythonRecipe(recipe_from(draft));
      });
  module.def("reduce_with", reduce_with);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.emplace_back(set.name);
    return names;
  });
}

}  // namespace coterie
