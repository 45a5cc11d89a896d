// What every use of OpenSSL needs.
#pragma once

#include <memory>

namespace coterie::tls {

// Held around calls of the library. A fork waits for these to end, or the child could find one of
// OpenSSL's locks taken. So does the process's exit, at which OpenSSL frees its tables.
class InLibrary {
 public:
  InLibrary();
  InLibrary(const InLibrary&) = delete;
  ~InLibrary();
  // False on the thread that exits, once that has begun.
  explicit operator bool() const { return is_held_; }

 private:
  bool is_held_;
};

// Throws, with OpenSSL's reason, unless `succeeded`.
void check(bool succeeded, const char* doing);

template <auto free>
struct Free {
  void operator()(auto* object) const { free(object); }
};
template <class T, auto free>
using Owned = std::unique_ptr<T, Free<free>>;

}  // namespace coterie::tls
