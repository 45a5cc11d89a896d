// coterie._native.tls, for the connections that Python makes.
#include <nanobind/stl/optional.h>

#include "control/status_server.hpp"
#include "python/keys.hpp"
#include "python/submodules.hpp"
#include "transport/key_agreement.hpp"

namespace coterie::tls {
namespace {

struct Denied : std::exception {};

nb::bytes bytes_of(const auto& array) { return nb::bytes(array.data(), array.size()); }

[[noreturn]] void raise_end(const Session& session) {
  if (!session.refusal().empty()) {
    PyErr_SetString(PyExc_ConnectionError, tampering("the connection", session).c_str());
  } else {
    errno = session.error() ? session.error() : ECONNRESET;
    PyErr_SetFromErrno(PyExc_OSError);
  }
  throw nb::python_error();
}

void construct(Session* self, const nb::bytes& given, const std::optional<nb::bytes>& identity) {
  const Key key = key_from(given);
  identity ? new (self) Session(key, std::string(identity->c_str(), identity->size()))
           : new (self) Session([key](std::string_view) { return &key; });
}

bool shake_hands(Session& self, int socket) {
  const Session::State state = self.shake_hands(os::BorrowedFd(socket).fd());
  if (state == Session::State::kDenied) throw Denied();
  if (state == Session::State::kFailed) raise_end(self);
  return state == Session::State::kOpen;
}

std::size_t send(Session& self, int socket, const nb::bytes& data, std::size_t start) {
  const os::Bytes all = std::as_bytes(std::span(data.c_str(), data.size()));
  const os::Transfer transfer =
      self.write(os::BorrowedFd(socket).fd(), all.subspan(std::min(start, all.size())));
  if (transfer.ended) raise_end(self);
  return transfer.bytes;
}

nb::bytes receive(Session& self, int socket, std::size_t most) {
  const os::Memory room = os::allocate(most);
  const os::Transfer transfer = self.read(os::BorrowedFd(socket).fd(), {room.get(), most});
  if (transfer.ended) raise_end(self);
  return nb::bytes(room.get(), transfer.bytes);
}

const Submodule submodule("tls", [](nb::module_& module) {
  nb::exception<Denied>(module, "DeniedError", PyExc_ConnectionError);
  module.attr("STATUS_IDENTITY") = bytes_of(StatusServer::kIdentity);
  nb::class_<Session>(module, "Session")
      .def("__init__", construct, nb::arg(), nb::arg().none())
      .def("shake_hands", shake_hands)
      .def("send", send)
      .def("receive", receive);
  nb::class_<KeyPair>(module, "KeyPair")
      .def(nb::init<>())
      .def("public_key", [](const KeyPair& self) { return bytes_of(self.public_key()); })
      .def("wrap",
           [](const KeyPair& self, const nb::bytes& secret, const nb::bytes& theirs) {
             return bytes_of(self.wrap(key_from(secret), key_from(theirs)));
           })
      .def("unwrap", [](const KeyPair& self, const nb::bytes& wrapped, const nb::bytes& theirs) {
        return bytes_of(self.unwrap(key_from<KeyPair::Wrapped>(wrapped), key_from(theirs)));
      });
});

}  // namespace
}  // namespace coterie::tls
