// keel_draw: a number that no earlier call in this process has given. It keys the bits of StableHLO's stateful `rng`.
#include <atomic>
#include <cstdint>

#include "xla_ffi/runtime/handler.h"

namespace keel {
namespace {

void draw(const Call& call) {
  static std::atomic<uint64_t> draws = 0;
  if (call.output(0).bytes() != sizeof(uint64_t)) throw Error(Code::kInvalidArgument, "keel_draw gives one uint64.");
  *call.output(0).as<uint64_t>() = draws.fetch_add(1, std::memory_order_relaxed);
}

KEEL_HANDLER("keel_draw", draw);

}  // namespace
}  // namespace keel
