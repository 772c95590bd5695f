// How a custom call on the stock CPU device finds its program. It names it by a digest of the StableHLO that it
// carries, so that it means the same in every process.
#pragma once

#include <cstdint>
#include <string_view>

namespace keel {

void publish_program(int64_t digest, int64_t key);
void withdraw_program(int64_t digest, int64_t key);

// `load` is called for a digest that names no live program, and must publish one.
void set_program_loader(void (*load)(std::string_view stablehlo));

}  // namespace keel
