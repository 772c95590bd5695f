// How to write an XLA FFI handler:
//
//   void scale(const keel::Call& call) {
//     const float factor = call.scalar<float>("factor");
//     const keel::Array x = call.input(0), y = call.output(0);
//     for (int64_t i = 0; i < x.size(); ++i) y.as<float>()[i] = factor * x.as<float>()[i];
//   }
//   KEEL_HANDLER("keel_scale", scale);
//
// A handler fails by throwing keel::Error.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "xla/ffi/api/c_api.h"
#include "xla_ffi/runtime/error.h"

namespace keel {

// Bytes of one element in memory, where a type narrower than a byte takes a whole one. Zero if there is no such type.
size_t element_bytes(int dtype);

// A row-major operand of a call.
class Array {
 public:
  explicit Array(const XLA_FFI_Buffer* buffer) : buffer_(buffer) {}

  XLA_FFI_DataType dtype() const { return buffer_->dtype; }
  std::span<const int64_t> shape() const { return {buffer_->dims, static_cast<size_t>(buffer_->rank)}; }
  int64_t size() const {
    int64_t product = 1;
    for (int64_t extent : shape()) product *= extent;
    return product;
  }
  size_t bytes() const { return size() * element_bytes(dtype()); }
  std::byte* data() const { return as<std::byte>(); }
  template <typename T>
  T* as() const {
    return static_cast<T*>(buffer_->data);
  }

 private:
  const XLA_FFI_Buffer* buffer_;
};

// Ends a call whose handler has returned already. It must be invoked exactly once, from any thread.
using Completion = std::function<void(std::optional<Error>)>;

// A checked view of a call frame, whether Keel's executor or XLA built it.
class Call {
 public:
  explicit Call(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  XLA_FFI_CallFrame* frame() const { return frame_; }
  size_t inputs() const { return frame_->args.size; }
  size_t outputs() const { return frame_->rets.size; }
  Array input(size_t index) const;
  Array output(size_t index) const;

  bool has(std::string_view name) const;
  std::string_view string(std::string_view name) const;
  template <typename T>
  T scalar(std::string_view name) const {
    return *static_cast<const T*>(find_scalar(name, sizeof(T)));
  }
  template <typename T>
  std::span<const T> array(std::string_view name) const {
    const XLA_FFI_Array& found = find_array(name, sizeof(T));
    return {static_cast<const T*>(found.data), found.size};
  }

  // Whether the launch has failed or was interrupted. A handler that may take long polls this and returns early.
  bool cancelled() const;

  // Makes the call outlast its handler: its stream waits for the completion while the thread serves other streams.
  // The handler must not throw afterwards.
  Completion defer() const;

 private:
  const void* find(std::string_view name, XLA_FFI_AttrType type) const;
  const void* find_scalar(std::string_view name, size_t bytes) const;
  const XLA_FFI_Array& find_array(std::string_view name, size_t bytes) const;

  XLA_FFI_CallFrame* frame_;
};

// Answers XLA's question for a handler's version, if that is what the frame asks.
bool answer_metadata(XLA_FFI_CallFrame* frame);

// The exception that is being handled, as an error of the runtime that built the frame.
XLA_FFI_Error* report_current_error(XLA_FFI_CallFrame* frame);

// `function` returns nothing, or else what the handler shall return.
template <auto function>
XLA_FFI_Error* as_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && answer_metadata(frame)) return nullptr;
  try {
    if constexpr (std::is_void_v<decltype(function(Call(frame)))>) {
      function(Call(frame));
      return nullptr;
    } else {
      return function(Call(frame));
    }
  } catch (const std::exception&) {
    return report_current_error(frame);
  }
}

bool register_handler(std::string_view name, XLA_FFI_Handler* handler);
// Throws if there is none.
XLA_FFI_Handler* find_handler(std::string_view name);

}  // namespace keel

#define KEEL_HANDLER(name, function)                         \
  [[maybe_unused]] static const bool registered_##function = \
      ::keel::register_handler(name, ::keel::as_handler<function>)
