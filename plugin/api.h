// The plugin's table of PJRT functions, and how a file fills in its part.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "plugin/pjrt_calls.h"
#include "xla_ffi/runtime/error.h"

namespace keel::pjrt {

// The caller owns it.
Error* make_error(const keel::Error& error);
Error* unimplemented(void* args);

// A run of function slots: those of the API, or of an extension.
class Table {
 public:
  using Function = Error* (*)(void*);

  explicit Table(std::span<Function> slots);

  // Fills the slot that the lambda's argument names. The lambda fails by throwing.
  template <typename Lambda>
  void define(Lambda) {
    using Arguments = std::remove_reference_t<decltype(argument_of(&Lambda::operator()))>;
    slots_[Arguments::kSlot] = [](void* arguments) -> Error* {
      try {
        Lambda()(*static_cast<Arguments*>(arguments));
        return nullptr;
      } catch (const std::exception&) {
        return make_error(current_error());
      }
    };
  }

 private:
  template <typename Lambda, typename Arguments>
  static Arguments& argument_of(void (Lambda::*)(Arguments&) const);

  std::span<Function> slots_;
};

template <size_t slots>
struct Extension {
  Extension(ExtensionType type, Extension_Base* next) : base{sizeof(Extension), type, next} {}

  Extension_Base base;
  std::array<Table::Function, slots> functions;
};

void define_events(Table& table);
void define_client(Table& table);
void define_buffers(Table& table);
void define_executables(Table& table);
void define_dispatch(Table& table);
Extension_Base* layouts_extension(Extension_Base* next);
Extension_Base* shardings_extension(Extension_Base* next);
Extension_Base* profiler_extension(Extension_Base* next);

// What jaxlib knows as PJRT_Api.
const void* api();

// Hands the caller a string, and the means to free it.
OwnedText give(std::string text);
NamedValue named(std::string_view name, NamedValueType type);

// Strings in the form of Texts.
class TextList {
 public:
  void assign(std::vector<std::string> texts);
  Texts view() const { return {texts_.size(), pointers_.data(), sizes_.data()}; }

 private:
  std::vector<std::string> texts_;
  std::vector<const char*> pointers_;
  std::vector<size_t> sizes_;
};

// Handles cross the ABI as plain pointers.
template <typename T, typename... Arguments>
T* create(Arguments&&... arguments) {
  return std::make_unique<T>(std::forward<Arguments>(arguments)...).release();
}

template <typename T>
void destroy(T* handle) {
  std::default_delete<T>()(handle);
}

}  // namespace keel::pjrt
