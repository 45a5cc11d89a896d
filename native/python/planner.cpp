// Turns the plans that Python writes into their native form, and lets Python use the core's checks.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/arguments.hpp"
#include "python/arrays.hpp"
#include "python/group.hpp"

namespace coterie {
namespace {

template <class T>
T field(nb::handle object, const char* name) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(nb::cast<int>(nb::int_(object.attr(name))));
  } else {
    return nb::cast<T>(object.attr(name));
  }
}

Block block_from(nb::handle block) {
  if (block.is_none()) return {kIn, -1};
  return {field<Buffer>(block, "buffer"), field<int>(block, "number")};
}

Plan plan_from(nb::iterable steps, std::size_t stride) {
  constexpr int kFirstPhaseVerb = int(Step::Verb::kUnpack) + 1;
  Plan plan;
  for (nb::handle each : steps) {
    if (const int verb = int(field<Step::Verb>(each, "verb")); verb >= kFirstPhaseVerb) {
      plan.later_phases.push_back({Phase::When(verb - kFirstPhaseVerb)});
      continue;
    }
    Step step{field<Step::Verb>(each, "verb"), field<std::size_t>(each, "stage") * stride,
              block_from(each.attr("block")), field<bool>(each, "writes"),
              field<bool>(each, "partial")};
    step.to = field<std::vector<int>>(each, "to");
    for (nb::handle source : each.attr("sources")) {
      step.sources.push_back({field<int>(source, "rank"), block_from(source.attr("block")),
                              field<bool>(source, "partial"), field<bool>(source, "keep")});
    }
    const auto note = [&](Block block) {
      if (block.buffer == kHeld) plan.held = std::max<std::size_t>(plan.held, block.index + 1);
    };
    note(step.block);
    for (const Source& source : step.sources) note(source.block);
    (plan.later_phases.empty() ? plan.steps : plan.later_phases.back().steps)
        .push_back(std::move(step));
  }
  std::erase_if(plan.later_phases, [](const Phase& phase) { return phase.steps.empty(); });
  // One that begins with a phase needs no turn of the executor to get there.
  if (plan.steps.empty() && plan.later_phases.size() == 1 &&
      plan.later_phases[0].when == Phase::When::kAlways) {
    plan.steps = std::move(std::exchange(plan.later_phases, {})[0].steps);
  }
  return plan;
}

void make_planner(BoundPlanner* self, int rank, int size, nb::handle capacity, int slices,
                  bool may_meet, std::size_t most_bundled,
                  const std::vector<std::pair<std::size_t, int>>& thresholds, nb::callable write,
                  const nb::bytes& signing_key) {
  const nb::object chunking = capacity.attr("chunking");
  const auto number = [](nb::handle object, const char* name) {
    return field<std::size_t>(object, name);
  };
  const Collectives::Needs needs{
      {number(capacity, "depth"), number(capacity, "ring"), number(capacity, "pair_buffer")},
      {number(chunking, "least"), number(chunking, "most"), number(chunking, "pieces")}};
  std::vector<Planner::Choice> choices;
  for (const auto& [least, algorithm] : thresholds)
    choices.push_back({least, Algorithm(algorithm)});
  // Whichever thread needs a plan, or lets go of the planner, may lack the GIL.
  const std::shared_ptr<PyObject> function(write.release().ptr(), [](PyObject* object) {
    const nb::gil_scoped_acquire gil;
    Py_DECREF(object);
  });
  const auto writer = [function, size, most_bundled, stride = number(capacity, "stride")](
                          Algorithm algorithm, std::span<const int> arguments) {
    const nb::gil_scoped_acquire gil;
    const nb::object written =
        nb::handle(function.get())(int(algorithm), std::vector(arguments.begin(), arguments.end()));
    Plan plan = plan_from(nb::cast<nb::iterable>(written[0]), stride);
    plan.is_swap = algorithm == Algorithm::kEveryoneReduces && size > 1;
    plan.lap = nb::cast<std::size_t>(written[1]), plan.most_bundled = most_bundled;
    return plan;
  };
  auto planner =
      std::make_shared<Planner>(rank, size, needs, slices, may_meet, std::move(choices), writer);
  planner->signing_key.assign(signing_key.c_str(), signing_key.size());
  new (self) BoundPlanner{std::move(planner)};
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

nb::bytes describe(int origin, bool is_sparse, const std::string& name, std::size_t itemsize,
                   const std::vector<std::int64_t>& shape) {
  Descriptors bytes;
  descriptor::append(bytes, origin, is_sparse ? descriptor::kSparse : descriptor::kDense,
                     DType::named(name, itemsize), shape);
  return nb::bytes(bytes.data(), bytes.size());
}

nb::tuple read_descriptor(const nb::bytes& bytes) {
  const descriptor::Fields fields({bytes.c_str(), bytes.size()});
  const std::vector shape(fields.shape.begin(), fields.shape.end());
  return nb::make_tuple(decode(std::string(fields.name)), fields.itemsize,
                        nb::tuple(nb::cast(shape)));
}

}  // namespace

void bind_planner(nb::module_& module) {
  nb::class_<BoundPlanner>(module, "Planner").def("__init__", make_planner);
  module.def("check_op", [](nb::handle op, const std::string& name) {
    Arguments arguments{};
    arguments[kOp] = op.ptr();
    const DType* const known = DType::find(name);
    check_op(arguments.op(), known ? *known : DType{name, 0, 0, DType::kNumeric});
  });
  module.def("describe", describe);
  module.def("read_descriptor", read_descriptor);
  module.def("reduce_with", reduce_with);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.emplace_back(set.name);
    return names;
  });
}

}  // namespace coterie
