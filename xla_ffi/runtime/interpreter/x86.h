// The encodings of x86-64 with AVX2, as far as the writer uses them.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <vector>

namespace keel::interpreter {

// The frame's address stays in rbx, and that of the function's own data in rbp.
enum Word : uint8_t { kRax, kRcx, kRdx, kFrame, kData = 5, kRsi, kRdi };

// A register, or memory at a distance from one.
struct Place {
  Place(int number) : number(number) {}
  Place(Word base, int32_t offset) : number(base), is_memory(true), offset(offset) {}

  uint8_t number;
  bool is_memory = false;
  int32_t offset = 0;
};

// An instruction with a VEX prefix, by the fields of the manuals.
struct Vex {
  uint8_t prefix = 0, map = 0, opcode = 0, w = 0;

  explicit operator bool() const { return map; }
};

inline constexpr Vex kMove = {0, 1, 0x10}, kStore = {0, 1, 0x11}, kAnd = {1, 1, 0xDB}, kAndNot = {1, 1, 0xDF},
                     kOr = {1, 1, 0xEB}, kXor = {1, 1, 0xEF}, kBlend = {1, 3, 0x02}, kBlendByMask = {1, 3, 0x4A},
                     kPermute = {1, 2, 0x36}, kShuffle = {1, 1, 0x70}, kShuffleTwo = {0, 1, 0xC6},
                     kInsertHalf = {1, 3, 0x38}, kExtractHalf = {1, 3, 0x39}, kSignExtend = {1, 2, 0x25},
                     kMaskedLoad = {1, 2, 0x8C}, kMaskedStore = {1, 2, 0x8E}, kSigns = {0, 1, 0x50},
                     kTestSigns = {1, 2, 0x0E};

enum Condition { kCarry = 2, kNoCarry, kNotZero = 5 };

class Assembler {
 public:
  int32_t position() const { return code_.size(); }

  void put(std::initializer_list<int> bytes) {
    for (const int byte : bytes) code_.push_back(byte);
  }

  void put32(int32_t number) { put({number, number >> 8, number >> 16, number >> 24}); }

  // Gives what `aim` takes.
  int32_t jump_if(Condition condition) { return put({0x0F, 0x80 | condition}), put32(0), position(); }

  // Makes the distance that ends at `end` lead to `target`.
  void aim(int32_t end, int32_t target) {
    const int32_t distance = target - end;
    std::memcpy(&code_[end - sizeof(distance)], &distance, sizeof(distance));
  }

  // On whole words. `field` is a register, or the rest of the opcode.
  void word(std::initializer_list<int> opcode, int field, Place place) {
    put({0x48}), put(opcode), operands(field, place);
  }

  void load_word(Word to, Place from, int32_t bytes, bool is_signed = false) {
    if (bytes == 8) return word({0x8B}, to, from);
    if (bytes < 4) return word({0x0F, (is_signed ? 0xBD : 0xB5) + bytes}, to, from);
    if (is_signed) return word({0x63}, to, from);
    put({0x8B}), operands(to, from);
  }

  void store_word(Place to, Word from, int32_t bytes) {
    if (bytes == 8) return word({0x89}, from, to);
    if (bytes == 2) put({0x66});
    put({bytes == 1 ? 0x88 : 0x89}), operands(from, to);
  }

  // On 32 bytes, or else on 16. An instruction with one source has 0 for `first`.
  void vector(Vex instruction, int32_t bytes, int to, int first, Place second) {
    const int is_high = second.number >> 3, is_long = bytes > 16;
    put({0xC4, (~to & 8) << 4 | 0x40 | !is_high << 5 | instruction.map,
         instruction.w << 7 | (~first & 15) << 3 | is_long << 2 | instruction.prefix, instruction.opcode});
    operands(to, second);
  }

  void vector(Vex instruction, int32_t bytes, int to, int first, Place second, int immediate) {
    vector(instruction, bytes, to, first, second), put({immediate});
  }

  // These move 4, 8, 16 or 32 bytes.
  void load_vector(int to, Place from, int32_t bytes) {
    vector(bytes == 4 ? Vex{1, 1, 0x6E} : bytes == 8 ? Vex{2, 1, 0x7E} : kMove, bytes, to, 0, from);
  }

  void store_vector(Place to, int from, int32_t bytes) {
    vector(bytes == 4 ? Vex{1, 1, 0x7E} : bytes == 8 ? Vex{1, 1, 0xD6} : kStore, bytes, from, 0, to);
  }

 protected:
  std::vector<uint8_t> code_;

 private:
  void operands(int field, Place place) {
    const int registers = (field & 7) << 3 | (place.number & 7);
    if (!place.is_memory) return put({0xC0 | registers});
    if (place.offset == static_cast<int8_t>(place.offset)) return put({0x40 | registers, place.offset});
    put({0x80 | registers}), put32(place.offset);
  }
};

}  // namespace keel::interpreter
