// coterie._native.verbs. Its stub says what each name is for.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "python/submodules.hpp"
#include "transport/verbs/upgrade.hpp"

namespace coterie::verbs {
namespace {

namespace nb = nanobind;

Fabric open(const std::string& name, int port, int gid, std::size_t ring, double timeout) {
  if (!std::has_single_bit(ring) || ring < RdmaStream::kLeastRing || ring > RdmaStream::kMostRing) {
    throw nb::value_error("not a size that a ring can have");
  }
  // Half, so that a call whose connection stays on TCP still has time to finish.
  const Nanos patience = std::clamp<double>(timeout / 2 * kSecond, kLeastPatience, kMostPatience);
  Fabric fabric{.device = open_device(name, port, gid), .ring = ring, .patience = patience};
  probe(*fabric.device, ring);
  return fabric;
}

void bind(nb::module_& module) {
  module.attr("BUILT") = is_built();
  module.attr("LARGEST_RING") = RdmaStream::kMostRing;
  nb::exception<Error>(module, "Error");
  nb::class_<Reach>(module, "Reach").def("of", [](const Reach& self, int rank) {
    const Reach::Peer peer = self.of(rank);
    return nb::make_tuple(peer.offered, peer.proven, peer.obstacle);
  });
  nb::class_<Fabric>(module, "Fabric")
      .def(nb::init<>())
      .def("offer",
           [](Fabric& self, const std::vector<bool>& ranks, bool required) {
             self.required = required;
             return self.reach = std::make_shared<Reach>(ranks);
           })
      .def("drop", [](Fabric& self) { self = {}; });
  module.def("open", open, nb::call_guard<nb::gil_scoped_release>());
}

const Submodule submodule("verbs", bind);

}  // namespace
}  // namespace coterie::verbs
