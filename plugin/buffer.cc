#include "plugin/buffer.h"

#include <algorithm>
#include <utility>

#include "plugin/api.h"
#include "plugin/strided_copy.h"
#include "xla_ffi/runtime/handler.h"

namespace keel {
namespace {

// XLA's number for each of PJRT's.
constexpr int kTypes[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 16, 15, 18, 19,
                          20, 23, 24, 25, 21, 22, 17, 26, 27, 28, 29, 33, 32, 30, 31, 36, 35};
// Borrowing less saves no time, and exposes the array to later writes by its owner.
constexpr size_t kLeastBorrowedBytes = 16 << 10;

std::shared_ptr<Storage> allocate_storage(const pjrt::Memory& memory, size_t bytes) {
  auto storage = std::make_shared<Storage>();
  storage->block = memory.device->allocator->allocate(bytes);
  storage->data = storage->block.data();
  return storage;
}

void from_host(pjrt::Client_BufferFromHostBuffer& args) {
  if (args.type <= 0 || args.type >= std::ssize(kTypes)) {
    throw Error(Code::kUnimplemented, "The keel device does not know this element type.");
  }
  Port port{static_cast<XLA_FFI_DataType>(kTypes[args.type]), {args.dims.begin(), args.dims.end()}};
  const size_t element = port.bytes = element_bytes(port.dtype);
  for (int64_t extent : port.shape) port.bytes *= extent;
  pjrt::Memory* memory = args.memory ? args.memory : args.device->memories[0];
  const auto* data = static_cast<const std::byte*>(args.data);
  const std::span strides(args.byte_strides.data, args.byte_strides.size);
  std::shared_ptr<Storage> storage;
  if (args.host_buffer_semantics == pjrt::kImmutableZeroCopy && port.bytes >= kLeastBorrowedBytes &&
      reinterpret_cast<uintptr_t>(data) % kAlignment == 0 && is_row_major(port.shape, strides, element)) {
    storage = std::make_shared<Storage>();
    storage->data = const_cast<std::byte*>(data);
    storage->returned = std::make_shared<Outcome>();
  } else {
    storage = allocate_storage(*memory, port.bytes);
    copy_strided(storage->data, data, port.shape, strides, element);
  }
  args.done_with_host_buffer = make_event(storage->returned);
  args.buffer = pjrt::create<pjrt::Buffer>(port, memory, std::move(storage));
}

// Runs `read(bytes)` once the buffer has been written, and gives the outcome of both.
template <typename Read>
std::shared_ptr<Outcome> when_written(pjrt::Buffer& buffer, Read read) {
  std::shared_ptr<Storage> source = buffer.share();
  if (source->is_known()) {
    source->check();
    read(source->data);
    return nullptr;
  }
  auto outcome = std::make_shared<Outcome>();
  source->written->listen([=](const Error* error) {
    if (!error) read(source->data);
    outcome->set(error ? std::optional(*error) : std::nullopt);
  });
  return outcome;
}

void to_host(pjrt::Buffer_ToHostBuffer& args) {
  const Port& port = args.src->port;
  if (!args.dst) {
    args.dst_size = port.bytes;
    args.event = nullptr;
    return;
  }
  if (args.dst_size < port.bytes) throw Error(Code::kInvalidArgument, "The host buffer is too small for the array.");
  std::vector<int64_t> shape = port.shape, strides;
  if (args.host_layout) {
    const pjrt::Buffer_MemoryLayout_Tiled& layout = args.host_layout->tiled;
    if (args.host_layout->type != 0 || layout.num_tiles > 0 || layout.minor_to_major.size != shape.size()) {
      throw Error(Code::kUnimplemented, "The keel device copies to the host only in a layout without tiles.");
    }
    std::vector<int64_t> own(shape.size(), element_bytes(port.dtype));
    for (size_t axis = shape.size(); axis-- > 1;) own[axis - 1] = own[axis] * shape[axis];
    strides.resize(shape.size());
    for (size_t position = shape.size(); int64_t axis : layout.minor_to_major) {
      shape[--position] = port.shape.at(axis);
      strides[position] = own[axis];
    }
  }
  const auto read = [shape, strides, to = args.dst, element = element_bytes(port.dtype)](const std::byte* from) {
    copy_strided(static_cast<std::byte*>(to), from, shape, strides, element);
  };
  args.event = make_event(when_written(*args.src, read));
}

pjrt::Buffer* copy_to(pjrt::Buffer& buffer, pjrt::Memory* memory) {
  const size_t bytes = buffer.port.bytes;
  std::shared_ptr<Storage> copy = allocate_storage(*memory, bytes);
  copy->written = when_written(buffer, [copy, bytes](const std::byte* from) { copy_bytes(copy->data, from, bytes); });
  return pjrt::create<pjrt::Buffer>(buffer.port, memory, copy);
}

void* address_of(pjrt::Buffer& buffer) {
  const std::shared_ptr<Storage> storage = buffer.share();
  storage->check();
  return storage->data;
}

}  // namespace

int pjrt_type(XLA_FFI_DataType dtype) {
  // JAX holds a token as an empty array of bool.
  return std::ranges::find(kTypes, dtype == XLA_FFI_DataType_TOKEN ? XLA_FFI_DataType_PRED : dtype) - kTypes;
}

std::shared_ptr<Storage> pjrt::Buffer::share() {
  const std::lock_guard lock(mutex);
  if (storage) return storage;
  throw keel::Error(Code::kInvalidArgument,
                    "The array has been deleted, or donated to an earlier call. Use that call's result instead.");
}

std::shared_ptr<Storage> pjrt::Buffer::exchange(std::shared_ptr<Storage> other) {
  const std::lock_guard lock(mutex);
  return std::exchange(storage, std::move(other));
}

void pjrt::define_buffers(Table& table) {
  table.define([](Client_BufferFromHostBuffer& args) { from_host(args); });
  table.define([](Buffer_ToHostBuffer& args) { to_host(args); });
  table.define(
      [](Buffer_CopyToDevice& args) { args.dst_buffer = copy_to(*args.buffer, args.dst_device->memories[0]); });
  table.define([](Buffer_CopyToMemory& args) { args.dst_buffer = copy_to(*args.buffer, args.dst_memory); });
  table.define([](Buffer_Destroy& args) { destroy(args.buffer); });
  table.define([](Buffer_ElementType& args) { args.type = pjrt_type(args.buffer->port.dtype); });
  table.define([](Buffer_Dimensions& args) { args.dims = args.buffer->port.shape; });
  table.define([](Buffer_UnpaddedDimensions& args) { args.unpadded_dims = args.buffer->port.shape; });
  table.define([](Buffer_DynamicDimensionIndices& args) { args.dynamic_dim_indices = std::span<const size_t>(); });
  table.define([](Buffer_OnDeviceSizeInBytes& args) { args.on_device_size_in_bytes = args.buffer->port.bytes; });
  table.define([](Buffer_Device& args) { args.device = args.buffer->memory->device; });
  table.define([](Buffer_Memory& args) { args.memory = args.buffer->memory; });
  table.define([](Buffer_Delete& args) { args.buffer->exchange(nullptr); });
  table.define([](Buffer_IsDeleted& args) {
    const std::lock_guard lock(args.buffer->mutex);
    args.is_deleted = !args.buffer->storage;
  });
  table.define([](Buffer_IsOnCpu& args) { args.is_on_cpu = true; });
  table.define([](Buffer_ReadyEvent& args) {
    // jaxlib aborts if this function fails, so the event carries the error.
    try {
      args.event = make_event(args.buffer->share()->written);
    } catch (const keel::Error& error) {
      const auto outcome = std::make_shared<Outcome>();
      outcome->set(error);
      args.event = make_event(outcome);
    }
  });
  table.define([](Buffer_UnsafePointer& args) { args.buffer_pointer = address_of(*args.buffer); });
  table.define([](Buffer_IncreaseExternalReferenceCount& args) {
    // jaxlib never gives the reference back if asking for the address fails, so this fails first.
    std::shared_ptr<Storage> storage = args.buffer->share();
    storage->check();
    const std::lock_guard lock(args.buffer->mutex);
    args.buffer->viewed = std::move(storage);
    ++args.buffer->views;
  });
  table.define([](Buffer_DecreaseExternalReferenceCount& args) {
    std::shared_ptr<Storage> last;
    const std::lock_guard lock(args.buffer->mutex);
    if (--args.buffer->views == 0) last = std::move(args.buffer->viewed);
  });
  table.define([](Buffer_OpaqueDeviceMemoryDataPointer& args) { args.device_memory_ptr = address_of(*args.buffer); });
}

}  // namespace keel
