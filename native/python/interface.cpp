// Hands the core's C interface to other adapters.
#include "communicator/interface.hpp"

#include "python/group.hpp"

namespace coterie {

void bind_interface(nb::module_& module) {
  module.attr("INTERFACE") = nb::capsule(&kInterface, "coterie.interface");
  module.def("communicator_of", [](Group& group) {
    return nb::capsule(
        new coterie_communicator{group.core}, "coterie.communicator",
        [](void* each) noexcept { delete static_cast<coterie_communicator*>(each); });
  });
}

}  // namespace coterie
