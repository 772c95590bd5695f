#include "plugin/buffer.h"

#include <algorithm>
#include <utility>

#include "plugin/api.h"
#include "plugin/host.h"
#include "plugin/keyboard.h"
#include "plugin/layouts.h"
#include "plugin/strided_copy.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/narrow_types.h"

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

// On the host, no elements share a byte.
size_t host_bytes(const Port& port) {
  size_t bytes = element_bytes(port.dtype);
  for (int64_t extent : port.shape) bytes *= extent;
  return bytes;
}

Port port_of(int type, pjrt::List<const int64_t> shape) {
  Port port{xla_type(type), {shape.begin(), shape.end()}};
  if (port.dtype == XLA_FFI_DataType_INVALID)
    throw Error(Code::kUnimplemented, "Keel does not know this element type.");
  const int bits = device_bits(port.dtype);
  port.bytes = bits ? packed_bytes(host_bytes(port), bits) : host_bytes(port);
  return port;
}

// `shape` and `strides` are the host array's, in the order in which the device stores the axes.
void pack_from_host(std::byte* to, const void* from, const Port& port, std::span<const int64_t> shape,
                    std::span<const int64_t> strides) {
  Block ordered;
  if (!is_row_major(shape, strides, 1)) {
    ordered = Allocator::shared().allocate(host_bytes(port));
    copy_strided(ordered.data(), static_cast<const std::byte*>(from), shape, strides, 1);
    from = ordered.data();
  }
  pack_elements(to, from, host_bytes(port), device_bits(port.dtype));
}

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kAlignment == 0; }

std::shared_ptr<Storage> borrow(const void* data) {
  auto storage = std::make_shared<Storage>();
  storage->data = static_cast<std::byte*>(const_cast<void*>(data));
  storage->returned = std::make_shared<Outcome>();
  return storage;
}

void from_host(pjrt::Client_BufferFromHostBuffer& args) {
  const Port port = port_of(args.type, args.dims);
  const size_t element = element_bytes(port.dtype);
  pjrt::Memory* memory = args.memory ? args.memory : args.device->memories[0];
  pjrt::Layout* layout = layout_of(args.device_layout, port.shape.size());
  std::span<const int64_t> shape = port.shape, strides(args.byte_strides.data, args.byte_strides.size);
  std::vector<int64_t> stored_shape, stored_strides;
  if (layout) {
    strides = stored_strides = strides.empty() ? in_stored_order(layout, byte_strides(nullptr, shape, element))
                                               : in_stored_order(layout, strides);
    shape = stored_shape = in_stored_order(layout, shape);
  }
  std::shared_ptr<Storage> storage;
  if (device_bits(port.dtype)) {
    storage = allocate_storage(*memory, port.bytes);
    pack_from_host(storage->data, args.data, port, shape, strides);
  } else if (args.host_buffer_semantics == pjrt::kImmutableZeroCopy && port.bytes >= kLeastBorrowedBytes &&
             is_aligned(args.data) && is_row_major(shape, strides, element)) {
    storage = borrow(args.data);
  } else {
    storage = allocate_storage(*memory, port.bytes);
    copy_strided(storage->data, static_cast<const std::byte*>(args.data), shape, strides, element);
  }
  args.done_with_host_buffer = make_event(storage->returned);
  args.buffer = pjrt::create<pjrt::Buffer>(port, memory, layout, std::move(storage));
}

// How DLPack's arrays come in.
void view(pjrt::Client_CreateViewOfDeviceBuffer& args) {
  const Port port = port_of(args.element_type, args.dims);
  pjrt::Memory* memory = args.has(args.memory) && args.memory ? args.memory : args.device->memories[0];
  pjrt::Layout* layout = layout_of(args.layout, port.shape.size());
  // jaxlib answers this code with a copy, if it may make one, and JAX looks for the words "is not aligned to".
  if (!is_aligned(args.device_buffer_ptr)) {
    throw Error(Code::kInvalidArgument, "The data is not aligned to " + std::to_string(kAlignment) + " bytes.");
  }
  std::shared_ptr<Storage> storage = borrow(args.device_buffer_ptr);
  if (const auto release = args.on_delete_callback) {
    storage->returned->listen(
        [release, data = args.device_buffer_ptr, owner = args.on_delete_callback_arg](const Error*) {
          // The owner is most often a Python object.
          if (host().is_alive) release(data, owner);
        });
  }
  args.buffer = pjrt::create<pjrt::Buffer>(port, memory, layout, std::move(storage));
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
  const size_t bytes = host_bytes(port);
  if (!args.dst) {
    args.dst_size = bytes;
    args.event = nullptr;
    return;
  }
  if (args.dst_size < bytes) throw Error(Code::kInvalidArgument, "The host buffer is too small for the array.");
  const pjrt::Layout* wanted = args.host_layout ? layout_of(args.host_layout, port.shape.size()) : args.src->layout;
  const size_t element = element_bytes(port.dtype);
  const std::vector<int64_t> shape = in_stored_order(wanted, port.shape);
  const std::vector<int64_t> strides = in_stored_order(wanted, byte_strides(args.src->layout, port.shape, element));
  const int bits = device_bits(port.dtype);
  // Allocated here, since `read` may run where it cannot throw.
  std::shared_ptr<Block> unpacked;
  if (bits && !is_row_major(shape, strides, element))
    unpacked = std::make_shared<Block>(Allocator::shared().allocate(bytes));
  const auto read = [shape, strides, element, bits, bytes, unpacked, to = args.dst](const std::byte* from) {
    if (bits) {
      unpack_elements(unpacked ? unpacked->data() : to, from, bytes, bits);
      if (!unpacked) return;
      from = unpacked->data();
    }
    copy_strided(static_cast<std::byte*>(to), from, shape, strides, element);
  };
  args.event = make_event(when_written(*args.src, read));
}

pjrt::Buffer* copy_to(pjrt::Buffer& buffer, pjrt::Memory* memory) {
  const size_t bytes = buffer.port.bytes;
  std::shared_ptr<Storage> copy = allocate_storage(*memory, bytes);
  copy->written = when_written(buffer, [copy, bytes](const std::byte* from) { copy_bytes(copy->data, from, bytes); });
  return pjrt::create<pjrt::Buffer>(buffer.port, memory, buffer.layout, copy);
}

void* address_of(pjrt::Buffer& buffer) {
  const std::shared_ptr<Storage> storage = buffer.share();
  storage->check();
  return storage->data;
}

}  // namespace

int pjrt_type(XLA_FFI_DataType dtype) { return std::ranges::find(kTypes, dtype) - kTypes; }

XLA_FFI_DataType xla_type(int pjrt_type) {
  return static_cast<XLA_FFI_DataType>(pjrt_type > 0 && pjrt_type < std::ssize(kTypes) ? kTypes[pjrt_type] : 0);
}

std::span<const int64_t> pjrt_shape(const Port& port) {
  return port.dtype == XLA_FFI_DataType_TOKEN ? std::span<const int64_t>() : port.shape;
}

std::shared_ptr<Storage> pjrt::Buffer::share() {
  const std::lock_guard lock(mutex);
  if (has_storage()) return storage;
  throw keel::Error(Code::kInvalidArgument,
                    "The array has been deleted, or donated to an earlier call. Use that call's result instead.");
}

std::shared_ptr<Storage> pjrt::Buffer::exchange(std::shared_ptr<Storage> other, std::shared_ptr<Refund> promised) {
  const std::lock_guard lock(mutex);
  refund.swap(promised);
  return std::exchange(storage, std::move(other));
}

bool pjrt::Buffer::has_storage() {
  if (refund && refund->is_due) storage = std::move(std::exchange(refund, nullptr)->storage);
  return storage != nullptr;
}

void pjrt::define_buffers(Table& table) {
  table.define([](Client_BufferFromHostBuffer& args) { from_host(args); });
  table.define([](Client_CreateViewOfDeviceBuffer& args) { view(args); });
  table.define([](Buffer_ToHostBuffer& args) { to_host(args); });
  table.define(
      [](Buffer_CopyToDevice& args) { args.dst_buffer = copy_to(*args.buffer, args.dst_device->memories[0]); });
  table.define([](Buffer_CopyToMemory& args) { args.dst_buffer = copy_to(*args.buffer, args.dst_memory); });
  table.define([](Buffer_Destroy& args) { destroy(args.buffer); });
  table.define([](Buffer_ElementType& args) { args.type = pjrt_type(args.buffer->port.dtype); });
  table.define([](Buffer_Dimensions& args) { args.dims = pjrt_shape(args.buffer->port); });
  table.define([](Buffer_UnpaddedDimensions& args) { args.unpadded_dims = pjrt_shape(args.buffer->port); });
  table.define([](Buffer_DynamicDimensionIndices& args) { args.dynamic_dim_indices = std::span<const size_t>(); });
  table.define([](Buffer_OnDeviceSizeInBytes& args) { args.on_device_size_in_bytes = args.buffer->port.bytes; });
  table.define([](Buffer_Device& args) { args.device = args.buffer->memory->device; });
  table.define([](Buffer_Memory& args) { args.memory = args.buffer->memory; });
  table.define([](Buffer_Delete& args) { args.buffer->exchange(nullptr); });
  table.define([](Buffer_IsDeleted& args) {
    const std::lock_guard lock(args.buffer->mutex);
    args.is_deleted = !args.buffer->has_storage();
  });
  table.define([](Buffer_IsOnCpu& args) { args.is_on_cpu = true; });
  table.define([](Buffer_ReadyEvent& args) {
    release_held_interrupt();
    // jaxlib aborts if this function fails, so the event carries the error.
    try {
      args.event = make_event(args.buffer->share()->written);
    } catch (const keel::Error& error) {
      const auto outcome = std::make_shared<Outcome>();
      outcome->set(error);
      args.event = make_event(outcome);
    }
  });
  table.define([](Buffer_UnsafePointer& args) {
    // Nobody says when this address is no longer used.
    args.buffer->share()->copies.expose();
    args.buffer_pointer = address_of(*args.buffer);
  });
  table.define([](Buffer_IncreaseExternalReferenceCount& args) {
    // jaxlib never gives the reference back if asking for the address fails, so this fails first.
    std::shared_ptr<Storage> storage = args.buffer->share();
    storage->check();
    // DLPack's views can be written, and cannot be told from NumPy's here.
    storage->copies.expose();
    const std::lock_guard lock(args.buffer->mutex);
    args.buffer->viewed = std::move(storage);
    ++args.buffer->views;
  });
  table.define([](Buffer_DecreaseExternalReferenceCount& args) {
    std::shared_ptr<Storage> last;
    const std::lock_guard lock(args.buffer->mutex);
    if (args.buffer->viewed) args.buffer->viewed->copies.conceal();
    if (--args.buffer->views == 0) last = std::move(args.buffer->viewed);
  });
  table.define([](Buffer_OpaqueDeviceMemoryDataPointer& args) { args.device_memory_ptr = address_of(*args.buffer); });
}

}  // namespace keel
