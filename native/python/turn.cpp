// coterie._native.rounds: a collective that Python makes in several rounds.
#include <nanobind/stl/string.h>

#include "python/bound_call.hpp"
#include "python/submodules.hpp"

namespace coterie {
namespace {

// One call's place in its group's order. Its rounds share its number, signature, words and
// deadline, so to the other ranks, and in errors, they are that one call.
class Turn {
 public:
  Turn(nb::object owner, nb::handle words, std::uint64_t bytes, Nanos timeout, bool blocks)
      : owner_(std::move(owner)), group_(nb::cast<Group&>(owner_)) {
    relabel(whole_, words);
    whole_.input_size = bytes, whole_.timeout = timeout;
    in_group([&] { group_.core->begin_rounds(whole_, blocks); });
  }
  // A signal's exception can come between any two lines of Python.
  ~Turn() { end(kInterrupted); }

  nb::object run(Prepared& prepared) {
    const std::unique_ptr<BoundCollective> round = take(prepared);
    in_group([&] { round->begin_round(whole_); });
    try {
      round->wait(kNever);
    } catch (const std::exception&) {
      round->abandon();
      throw;
    }
    return round->result();
  }

  nb::object start(Prepared& prepared) {
    std::unique_ptr<BoundCollective> round = take(prepared);
    BoundCollective& adopted = *round;
    const nb::object work =
        make_work(std::move(round), [&] { in_group([&] { adopted.begin_round(whole_); }); });
    return keep_quiet(work), work;
  }

  void end(const std::string& failure) {
    if (!std::exchange(over_, true)) group_.core->end_rounds(whole_, failure);
  }

 private:
  void in_group(auto step) try { step(); } catch (const std::exception&) {
    group_.rethrow(owner_);
  }
  std::unique_ptr<BoundCollective> take(Prepared& prepared) {
    if (over_ || !dynamic_cast<BoundCollective*>(prepared.call.get())) {
      throw std::logic_error("this is not a round of a call");
    }
    prepared.call->adopt(owner_);
    return std::unique_ptr<BoundCollective>(
        static_cast<BoundCollective*>(prepared.take().release()));
  }

  const nb::object owner_;
  Group& group_;
  Task whole_;
  bool over_ = false;
};

const Submodule rounds("rounds", [](nb::module_& module) {
  nb::class_<Turn>(module, "Turn")
      .def(nb::init<nb::object, nb::handle, std::uint64_t, Nanos, bool>())
      .def("run", &Turn::run)
      .def("start", &Turn::start)
      .def("end", [](Turn& self) { self.end(""); })
      .def("give_up", &Turn::end);
});

}  // namespace
}  // namespace coterie
