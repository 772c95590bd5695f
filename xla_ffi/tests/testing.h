// All that the C++ tests need of a framework, so that they build with nothing but the runtime.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "xla_ffi/runtime/error.h"

#define CHECK(condition) ::keel::check(static_cast<bool>(condition), #condition, __FILE__, __LINE__)

namespace keel {

inline void check(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::abort();
}

template <typename Function>
std::optional<Error> error_of(const Function& function) {
  try {
    function();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

inline bool says(const std::optional<Error>& error, std::string_view words) {
  return error && std::string_view(error->what()).find(words) != std::string_view::npos;
}

}  // namespace keel
