// Parts of coterie._native that bind themselves. Each has a stub in src/coterie/_native/.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace coterie {

// A static one of these adds `coterie._native.<name>`, after the main module's own types.
struct Submodule {
  Submodule(const char* name, void (*bind)(nanobind::module_&)) : name(name), bind(bind) {
    all().push_back(this);
  }
  static std::vector<const Submodule*>& all() {
    static std::vector<const Submodule*> submodules;
    return submodules;
  }

  const char* const name;
  void (*const bind)(nanobind::module_&);
};

}  // namespace coterie
