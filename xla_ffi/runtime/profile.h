// Records the calls of every launch of the process, between a start and a stop.
#pragma once

#include <memory>
#include <vector>

#include "xla_ffi/runtime/executor.h"

namespace keel {

struct Profile {
  struct Span {
    const Program* program;
    uint32_t call;
    int ordinal;
    Clock::time_point start, end;
  };

  std::vector<Span> spans;
  // Calls that came after the profile was full.
  size_t dropped = 0;
  // Keeps the spans' programs alive.
  std::vector<std::shared_ptr<const Program>> programs;
};

void start_profile();
Profile stop_profile();
// Null unless a profile is being recorded.
Observer* active_profile();

}  // namespace keel
