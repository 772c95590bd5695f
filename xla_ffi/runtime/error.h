// The one exception of the runtime. It is caught wherever a C interface begins.
#pragma once

#include <cstddef>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

namespace keel {

// The values are those of both XLA FFI and PJRT.
enum class Code : int {
  kCancelled = 1,
  kUnknown = 2,
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13,
};

struct Error : std::runtime_error {
  Error(Code code, const std::string& message, std::exception_ptr cause = nullptr)
      : std::runtime_error(message), code(code), cause(std::move(cause)) {}

  Code code;
  // What a callback raised, for a caller that can raise it again.
  std::exception_ptr cause;
};

// The exception that is being handled, as an Error.
Error current_error();

// Such as "1.5 MiB".
std::string format_bytes(size_t bytes);

}  // namespace keel
