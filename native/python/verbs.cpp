// coterie._native.verbs. Its stub says what each name is for.
#include "python/submodules.hpp"
#include "transport/verbs/fabric.hpp"

namespace coterie::verbs {
namespace {

namespace nb = nanobind;

void bind(nb::module_& module) { nb::class_<Fabric>(module, "Fabric").def(nb::init<>()); }

const Submodule submodule("verbs", bind);

}  // namespace
}  // namespace coterie::verbs
