#pragma once

#include <xla/ffi/api/c_api.h>

namespace coterie::jax {

// Makes one call of the core. Its first operand and its first result are tokens.
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame);

}  // namespace coterie::jax
