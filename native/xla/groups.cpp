#include "xla/groups.hpp"

#include <pthread.h>

namespace coterie::jax {
namespace {

// XLA's own threads have no signals to look for, and take the GIL only to log a long wait.
constexpr double kLeastWaitLogged = 1;

std::mutex mutex;
// Never destroyed, since XLA's threads may outlive the module.
auto& groups = *new std::unordered_map<std::int64_t, std::shared_ptr<const Group>>;

struct WithGil {
  ~WithGil() { PyGILState_Release(state); }
  const PyGILState_STATE state = PyGILState_Ensure();
};

// A new reference to the error that is set, which it clears.
PyObject* take_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type), Py_XDECREF(traceback);
  return value;
}

// XLA carries only the words of an error, so a signal's is raised once Python runs again.
void raise_later(PyObject* error) {
  const auto raise = [](void* pointer) {
    auto* const kept = static_cast<PyObject*>(pointer);
    PyErr_SetObject(PyExceptionInstance_Class(kept), kept);
    Py_DECREF(kept);
    return -1;
  };
  if (Py_AddPendingCall(raise, error) < 0) Py_DECREF(error);
}

}  // namespace

Group::Group(coterie_communicator* borrowed, PyObject* reference, PyObject* describe)
    : communicator(core->copy(borrowed)), reference_(reference), describe_(describe) {
  if (!communicator) throw std::bad_alloc();
}

void Group::add(std::int64_t number, std::shared_ptr<const Group> group) {
  [[maybe_unused]] static const int survives_forks =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  const std::lock_guard lock(mutex);
  groups.emplace(number, std::move(group));
}

void Group::remove(std::int64_t number) {
  std::unique_lock lock(mutex);
  const auto removed = groups.extract(number);
  lock.unlock();
  if (removed) removed.mapped()->is_removed_ = true;
}

std::shared_ptr<const Group> Group::find(std::int64_t number) {
  const std::lock_guard lock(mutex);
  const auto found = groups.find(number);
  return found == groups.end() ? nullptr : found->second;
}

PyObject* Group::object() const {
  PyObject* const group = is_removed_ ? nullptr : PyObject_CallNoArgs(reference_);
  if (group != Py_None) return group;
  Py_DECREF(group);
  return nullptr;
}

int Group::check(void* self, coterie_request* request, double waited) {
  if (!Py_IsInitialized() || (waited < kLeastWaitLogged && !python->is_main_thread())) return false;
  const WithGil gil;
  PyObject* const group = static_cast<const Group*>(self)->object();
  const bool is_interrupted = group && python->check(group, request, waited);
  if (is_interrupted) raise_later(take_error());
  Py_XDECREF(group);
  return is_interrupted;
}

std::string Group::run(const coterie_call& call) const {
  const std::unique_ptr<coterie_request, void (*)(coterie_request*)> request(
      core->run(communicator, &call, check, const_cast<Group*>(this)), core->free_request);
  if (!request) return "MemoryError: there is no memory for a call";
  const coterie_status status = core->test(request.get());
  if (status == COTERIE_OK) return {};
  return status == COTERIE_CANCELLED ? "the call was interrupted" : explain(request.get());
}

std::string Group::explain(coterie_request* failed) const {
  std::string words = core->error(failed);
  if (!Py_IsInitialized()) return words;
  const WithGil gil;
  PyObject* const group = object();
  if (!group) return words;
  python->set_error(group, failed);
  PyObject* const error = take_error();
  PyObject* const described = PyObject_CallOneArg(describe_, error);
  const char* const better = described ? PyUnicode_AsUTF8(described) : nullptr;
  better ? void(words = better) : raise_later(take_error());
  Py_XDECREF(described), Py_DECREF(error), Py_DECREF(group);
  return words;
}

}  // namespace coterie::jax
