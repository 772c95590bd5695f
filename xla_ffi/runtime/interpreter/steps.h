// What the instructions that the writer does not write out do to a frame.
#pragma once

#include <string_view>

#include "xla_ffi/runtime/interpreter/function.h"

namespace keel::interpreter {

// A mask's lane is 32 bits that are all alike, and a pointer is an integer.
enum class Element : uint8_t { kVoid, kMask, kI8, kI16, kI32, kI64, kF32, kF64 };

struct Type {
  Element element = Element::kVoid;
  int32_t lanes = 1;

  bool is_float() const { return element >= Element::kF32; }
  int32_t lane_bytes() const { return "\0\4\1\2\4\10\4\10"[static_cast<int>(element)]; }
  // Steps work on blocks of 1, 4 or 8 lanes. The lanes that fill the last block hold anything.
  int32_t block() const { return lanes == 1 ? 1 : lanes <= 4 ? 4 : 8; }
  int32_t padded_lanes() const { return (lanes + block() - 1) / block() * block(); }
  int32_t padded_bytes() const { return padded_lanes() * lane_bytes(); }
};

struct Step;
using Run = void (*)(const Step*, std::byte* frame);

// Operands are offsets in the frame. Constants lie below its start, and values above.
struct Step {
  Run run;
  int32_t to = 0, a = 0, b = 0, c = 0, count = 0;
};

// The most arguments of a procedure in machine code.
inline constexpr int kMostWords = 16;

// Whether this CPU has the instructions that the writer and the steps use.
bool has_steps();

// These give null for what they lack. `count` is the number of lanes.

// to = f(a, b, c), by LLVM's name for an instruction, a comparison or an intrinsic. The type is that of `b`, or else of
// `a`. Besides those, "index" is a + b * c. Of floats, only a select is a step.
Run lanewise(std::string_view name, Type type);
Run conversion(std::string_view name, Type from, Type to);
// Lane i of `to` is at the frame's offset a[i].
Run permutation(Type type);
// Each lane of `to` is a.
Run splat(Type type);
// to = a[b]
Run extraction(Type type);
// Between the lanes of `b` whose mask `c` is set and memory at `a`, which is one pointer or one for each lane.
Run masked_load(Type type, bool is_dense);
Run masked_store(Type type, bool is_dense);
// to = a(b, c), a function of the C library on one lane.
Run library_call(Type type);

// to = *a, a byte that another thread sets.
void poll(const Step* step, std::byte* frame);
// to = a word with a bit for each of a's `count` lanes.
void mask_bits(const Step* step, std::byte* frame);
// to = &a
void address_of(const Step* step, std::byte* frame);
// to = a(...), whose `count` arguments are at the offsets that b lists.
void call(const Step* step, std::byte* frame);

}  // namespace keel::interpreter
