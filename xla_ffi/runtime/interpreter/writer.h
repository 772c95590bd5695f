// Writes the machine code that carries out a function's instructions on its frame, one after another.
//
// Common instructions are written out: scalar integers go through the frame, and floats and vectors of 4- or 8-byte
// lanes through `Registers`, 32 bytes at a time. Any other is a call of its step. Numbers are offsets in the frame.
#pragma once

#include <map>
#include <span>
#include <string_view>

#include "xla_ffi/runtime/interpreter/registers.h"
#include "xla_ffi/runtime/interpreter/steps.h"

namespace keel::interpreter {

struct Typed {
  Type type;
  int32_t at = 0;
};

class Writer : Assembler {
 public:
  Writer();

  using Assembler::aim;
  using Assembler::position;

  // The operands are those of the steps of the same names. Each gives false, and writes nothing, if it takes a step.
  bool lanewise(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c);
  bool conversion(std::string_view name, Typed from, Typed to);
  bool splat(Typed to, int32_t scalar);
  // Each place lies in one of the two.
  bool permutation(Typed to, std::span<const int64_t> places, Typed a, Typed b);
  // Of consecutive elements, with zeros in the other lanes.
  bool masked_load(Typed to, int32_t pointer, int32_t mask);
  bool masked_store(Typed from, int32_t pointer, int32_t mask);

  void call(const Step& step);
  void move(int32_t to, int32_t from, int32_t bytes);
  void load(Typed to, int32_t pointer);
  void store(Typed from, int32_t pointer);
  // to = pointer + index * size
  void offset(int32_t to, int32_t pointer, Typed index, int32_t size);
  // to = whether any lane is set.
  void any(int32_t to, Typed mask);
  void forget(int32_t at, int32_t bytes) { registers_.forget(at, bytes); }

  // These give what `aim` takes. A branch is taken if the mask is set.
  int32_t branch(int32_t mask);
  int32_t jump();
  // Between blocks, where no register holds anything, and where a slot may be written again.
  void move_in_frame(int32_t to, int32_t from, int32_t bytes) { copy({kFrame, to}, {kFrame, from}, bytes); }
  void leave();

  // `void f(std::byte* frame)`, which runs at any address that is a multiple of 32.
  std::vector<uint8_t> finish();

 private:
  using Lanes = std::array<int32_t, 8>;

  Place data(const Lanes& lanes);
  Place repeated(int64_t number, int32_t lane_bytes);
  Place first_lanes(int32_t count);
  void copy(Place to, Place from, int32_t bytes);
  void read_word(Word to, int32_t at, int32_t bytes, bool is_signed = false);

  bool on_words(std::string_view name, int32_t bytes, int32_t to, int32_t a, int32_t b, int32_t c);
  bool on_floats(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c);
  bool on_integers(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c);
  bool compare_integers(std::string_view name, Type type, int32_t to, int32_t a, int32_t b);
  void convert_word(bool is_signed, Typed from, Typed to);
  void pieces(Type type, auto visit);
  void narrow(Type wide, int32_t to, auto make_half);
  void compare(Type type, int32_t to, int32_t a, int32_t b, auto test);
  void low_words(int to, int from);
  int mask_for(Type type, int32_t mask, int32_t offset, int32_t bytes);
  int exact_mask_for(Type type, int32_t mask, int32_t offset, int32_t bytes);

  Registers registers_{*this};
  // Steps and constants, which follow the code.
  std::vector<Lanes> data_;
  std::map<Lanes, int32_t> data_offsets_;
  int32_t data_reference_ = 0;
};

}  // namespace keel::interpreter
