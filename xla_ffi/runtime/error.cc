#include "xla_ffi/runtime/error.h"

#include <cstdio>
#include <new>

#include "xla_ffi/runtime/system.h"

namespace keel {

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error(Code::kResourceExhausted, "Out of memory, of " + describe_memory_limit() + ".");
  } catch (const std::exception& error) {
    return Error(Code::kInternal, error.what());
  } catch (...) {
    return Error(Code::kUnknown, "An exception was thrown that is no std::exception.");
  }
}

std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " bytes";
  double amount = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; amount >= 1024; amount /= 1024) ++prefix;
  char text[32];
  std::snprintf(text, sizeof text, "%.1f %ciB", amount, *prefix);
  return text;
}

}  // namespace keel
