// The Python functions to which the bindings leave whatever is unusual.
#pragma once

#include "python/tensors.hpp"

namespace coterie {

class Hook {
 public:
  constexpr Hook(const char* module, const char* name) : module_(module), name_(name) {}

  nb::handle get() {
    if (!object_) [[unlikely]] {
      Untraced untraced;
      untraced.begin();
      object_ = nb::object(nb::module_::import_(module_).attr(name_)).release().ptr();
    }
    return object_;
  }
  template <class... Arguments>
  [[gnu::noinline]] nb::object operator()(Arguments&&... arguments) {
    Untraced untraced;
    untraced.begin();
    return get()(std::forward<Arguments>(arguments)...);
  }

 private:
  const char *module_, *name_;
  PyObject* object_ = nullptr;
};

}  // namespace coterie
