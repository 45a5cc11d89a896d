// The native base of coterie.Work. _native/__init__.pyi says what each of its methods does.
#pragma once

#include "communicator/communicator.hpp"
#include "python/interpreter.hpp"

namespace coterie {

// A call in the background, as its Work needs it. Pending in coterie/_work.py is the same for the
// calls that Python makes.
class Pending {
 public:
  virtual ~Pending() = default;

  virtual bool is_done() = 0;
  virtual bool is_cancelled() = 0;
  virtual bool sends() = 0;
  virtual bool cancel() = 0;
  virtual bool wait(Nanos patience) = 0;
  virtual void hurry() = 0;
  virtual void advance() {}
  virtual bool warn(WaitWarning& warning, Nanos waited) = 0;
  virtual nb::object result() = 0;
  virtual bool withdraw() = 0;
  virtual void claim() = 0;
  virtual int traverse(visitproc, void*) { return 0; }
};

// A Work that is kept alive until its call is done.
nb::object new_work(std::unique_ptr<Pending> pending);
// For a Work whose call never began, or has ended in an error that its caller gets.
void disown(nb::handle work);
// Its error is not logged if nobody asks for it.
void keep_quiet(nb::handle work);

// `begin` starts the call. If it throws, the call must be over or not have begun.
template <class Begin>
nb::object make_work(std::unique_ptr<Pending> pending, Begin begin) {
  nb::object work = new_work(std::move(pending));
  try {
    begin();
  } catch (const std::exception&) {
    disown(work);
    throw;
  }
  return work;
}

}  // namespace coterie
