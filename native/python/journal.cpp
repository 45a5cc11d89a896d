// coterie._native.journal. Its stub says what each name is for.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "journal/journal.hpp"
#include "python/group.hpp"
#include "python/keys.hpp"
#include "python/submodules.hpp"

namespace coterie::journal {
namespace {

// This process's groups, of all its worlds. Its lock comes after a control plane's.
struct Register {
  struct Line {
    std::weak_ptr<Membership> membership;
    std::shared_ptr<const std::string> description;
  };

  std::mutex mutex;
  std::vector<Line> lines;
  std::size_t sweep_at = 0;
};
// Never freed, since a service thread may answer while the process exits.
Register* groups = new Register;

// coterie/_runtime/journal.py reads it.
std::string describe(const Membership& group, const std::string& description) {
  const std::uint64_t key = group.heading.key;
  return std::string(reinterpret_cast<const char*>(&key), sizeof key) + description;
}

void write_ends(Frame& frame, ControlPlane& control) {
  std::vector<Blame> ends;
  for (int rank = 0; rank < control.size(); ++rank) {
    if (const auto& end = control.peer(rank).end) ends.push_back(*end);
  }
  frame.number(ends.size());
  for (const Blame& end : ends) end.write(frame);
}

void write_groups(Frame& frame) {
  std::lock_guard lock(groups->mutex);
  for (const Register::Line& line : groups->lines) {
    if (const auto membership = line.membership.lock()) {
      frame.text(describe(*membership, *line.description)).number(membership->health->issued);
    }
  }
}

// coterie/_tools/status/query.py reads the answer.
void open_status_server(Group& group, const nb::bytes& given, std::uint64_t version,
                        const nb::bytes& world) {
  ControlPlane& control = group.world()->control();
  const tls::Key key = key_from(given);
  const auto answer = [&control, key, version,
                       about = std::string(world.c_str(), world.size())](bool own_user) {
    Frame frame(Topic::kReport);
    frame.number(version).number(control.rank()).text(about);
    frame.text({reinterpret_cast<const char*>(key.data()), own_user ? key.size() : 0});
    frame.text(calls.read()).number(os::now()).number(calls.missed());
    write_ends(frame, control);
    write_groups(frame);  // after the entries, so that their counts include those calls
    return frame;
  };
  std::lock_guard lock(control.mutex);
  control.connections().status_server = StatusServer{key, answer};
}

// A call that waits in Python, and that no engine runs.
struct Span {
  Span(Group& group, std::string text) {
    task.words = std::move(text);
    std::lock_guard lock(calls.lock);
    calls.open(task.mark, group.membership().heading, task, Mode::kBlocking);
    task.mark.waits_since(os::now());
  }

  Task task;
};

const Submodule submodule("journal", [](nb::module_& module) {
  module.def("open_status_server", open_status_server);
  module.def("trace_into", [](int segment) { calls.trace_into(os::Fd::adopt(segment)); });
  module.def("start_afresh", [] {
    calls.start_afresh();
    groups = new Register;  // a thread that the fork left behind may hold the old one's lock
  });
  nb::class_<Span>(module, "Span")
      .def(nb::init<Group&, std::string>())
      .def("close", [](Span& self, bool failed) {
        self.task.mark.close(failed ? State::kFailed : State::kDone);
      });
});

}  // namespace

void enrol(const std::shared_ptr<Membership>& group,
           std::shared_ptr<const std::string> description) {
  if (calls.is_tracing()) calls.describe(describe(*group, *description));
  std::lock_guard lock(groups->mutex);
  if (groups->lines.size() >= groups->sweep_at) {
    std::erase_if(groups->lines,
                  [](const Register::Line& each) { return each.membership.expired(); });
    groups->sweep_at = 2 * groups->lines.size() + 1;
  }
  groups->lines.push_back({group, std::move(description)});
}

}  // namespace coterie::journal
