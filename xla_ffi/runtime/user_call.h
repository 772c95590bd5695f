// A call of a user's FFI handler, which must find all as it does in XLA's own runtime, and may do anything.
#pragma once

#include "xla/ffi/api/c_api.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel {

struct Frame;

// Stands for the handler that the frame's task names. Arrays of types narrower than a byte reach it packed, and what it
// or one of its tasks throws becomes the call's error.
XLA_FFI_Error* call_users_handler(XLA_FFI_CallFrame* frame);

// Runs a task for the user's handler that was last called on `frame`, never on the calling thread. `thread_count()`
// such tasks run at once, whatever the pool is doing.
void schedule_for_user(Frame& frame, TaskFunction function, void* data);

}  // namespace keel
