// The groups that compiled code can name, by number.
#pragma once

#include <Python.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "python/interface.h"

namespace coterie::jax {

inline const coterie_interface* core;
inline const coterie_python* python;

class Group {
 public:
  // With the GIL. `reference` is a weak one to the coterie.Group, and `describe` puts an error into
  // words. Python keeps both for as long as that lives.
  Group(coterie_communicator* borrowed, PyObject* reference, PyObject* describe);
  Group(const Group&) = delete;
  ~Group() { core->free_copy(communicator); }

  // Returns what went wrong, or nothing.
  std::string run(const coterie_call& call) const;

  static void add(std::int64_t number, std::shared_ptr<const Group> group);
  static void remove(std::int64_t number);
  // Null if it is gone.
  static std::shared_ptr<const Group> find(std::int64_t number);

  coterie_communicator* const communicator;

 private:
  static int check(void* self, coterie_request* request, double waited);
  std::string explain(coterie_request* failed) const;
  // With the GIL: a new reference, or null.
  PyObject* object() const;

  PyObject *const reference_, *const describe_;
  mutable bool is_removed_ = false;  // guarded by the GIL
};

}  // namespace coterie::jax
