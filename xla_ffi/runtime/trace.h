// Records how a launch on one core would have shared its work, for benchmarks/scaling.py to replay on many.
#pragma once

#include <cstdint>
#include <vector>

#include "xla_ffi/runtime/system.h"

namespace keel {

struct Mark {
  // A job for up to `value` threads begins; one of its pieces ends; the job ends; the next job's arrays have `value`
  // bytes; a stream arrives at the event before instruction `value`; a stream goes on from there.
  enum Kind : int64_t { kFork, kPiece, kJoin, kBytes, kArrive, kResume };

  Kind kind;
  int64_t value;
  Clock::time_point time;
};

// Set only while the process has one core and one launch.
inline std::vector<Mark>* trace = nullptr;

// For how many threads a handler should cut its work: those that have a core, or in a trace all that are planned.
int sharing_threads();

inline void mark(Mark::Kind kind, int64_t value = 0) {
  if (trace) [[unlikely]]
    trace->push_back({kind, value, Clock::now()});
}

}  // namespace keel
