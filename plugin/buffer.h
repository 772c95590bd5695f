// Arrays on a keel device.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "plugin/client.h"
#include "plugin/event.h"
#include "xla_ffi/runtime/packed_copies.h"
#include "xla_ffi/runtime/program.h"

namespace keel {

// An array's bytes, shared by its buffer, by launches that read it and by NumPy views. Whoever holds the only
// reference to storage that owns its block may overwrite it.
struct Storage {
  ~Storage() {
    if (returned) returned->set(std::nullopt);
  }
  bool is_known() const { return !written || written->is_known(); }
  // Waits, and throws if the array could not be computed.
  void check() const {
    if (written) written->check();
  }

  // Neither is set before `written` is: a launch allocates when it starts, not when it is queued.
  std::byte* data = nullptr;
  Block block;
  std::shared_ptr<Outcome> written;
  // For borrowed bytes: tells their owner that we are done with them.
  std::shared_ptr<Outcome> returned;
  // Not for borrowed bytes, which their owner may write.
  PackedCopies copies;
};

// Where a queued launch that never starts leaves the storage that was donated to it.
struct Refund {
  std::shared_ptr<Storage> storage;
  std::atomic<bool> is_due = false;
};

struct pjrt::Buffer {
  Buffer(const Port& port, Memory* memory, Layout* layout, std::shared_ptr<Storage> storage)
      : port(port), memory(memory), layout(layout), storage(std::move(storage)) {}

  // Throws if the buffer was deleted or donated.
  std::shared_ptr<Storage> share();
  // Puts other storage, or none, in the place of the buffer's.
  std::shared_ptr<Storage> exchange(std::shared_ptr<Storage> other, std::shared_ptr<Refund> promised = nullptr);
  // Takes a refund that is due. Needs the mutex.
  bool has_storage();

  const Port port;
  Memory* const memory;
  // Null for row-major.
  Layout* const layout;

  std::mutex mutex;
  std::shared_ptr<Storage> storage;
  std::shared_ptr<Refund> refund;
  // The same storage, while there are external views. They outlast deletion.
  std::shared_ptr<Storage> viewed;
  int views = 0;
};

// PJRT numbers element types differently from the rest of XLA.
int pjrt_type(XLA_FFI_DataType dtype);
// Invalid for a number that Keel does not know.
XLA_FFI_DataType xla_type(int pjrt_type);
// A token is an empty vector to Keel, and has no dimensions in PJRT.
std::span<const int64_t> pjrt_shape(const Port& port);

}  // namespace keel
