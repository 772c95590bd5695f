#include "xla_ffi/runtime/interpreter/writer.h"

#include <bit>

namespace keel::interpreter {
namespace {

constexpr int32_t kPieceBytes = 32;

template <typename T, size_t kCount>
const T* look_up(const std::pair<std::string_view, T> (&table)[kCount], std::string_view name) {
  const auto* found = std::ranges::find(table, name, &std::pair<std::string_view, T>::first);
  return found == std::end(table) ? nullptr : &found->second;
}

bool is_word(Type type) { return type.lanes == 1 && !type.is_float(); }
bool fills_registers(Type type) { return type.lane_bytes() >= 4; }
bool is_one_move(int32_t bytes) { return bytes >= 4 && bytes <= kPieceBytes && std::has_single_bit<uint32_t>(bytes); }
int32_t piece_bytes(Type type) { return std::min(type.padded_bytes(), kPieceBytes); }
int64_t sign_bit(Type type) { return uint64_t{1} << (8 * type.lane_bytes() - 1); }

// The flags' conditions. A minimum or a maximum takes its second operand under one.
constexpr std::pair<std::string_view, int> kConditions[] = {
    {"eq", 4},  {"ne", 5},  {"slt", 12}, {"sle", 14},  {"sgt", 15},  {"sge", 13}, {"ult", 2},
    {"ule", 6}, {"ugt", 7}, {"uge", 3},  {"smin", 15}, {"smax", 12}, {"umin", 7}, {"umax", 2}};
constexpr std::pair<std::string_view, int> kWordOpcodes[] = {
    {"add", 0x03}, {"sub", 0x2B}, {"and", 0x23}, {"or", 0x0B}, {"xor", 0x33}};
constexpr std::pair<std::string_view, int> kWordShifts[] = {{"shl", 4}, {"lshr", 5}, {"ashr", 7}};
constexpr std::pair<std::string_view, Word> kWordDivisions[] = {
    {"sdiv", kRax}, {"udiv", kRax}, {"srem", kRdx}, {"urem", kRdx}};

constexpr std::pair<std::string_view, uint8_t> kFloatOpcodes[] = {
    {"fadd", 0x58}, {"fmul", 0x59}, {"fsub", 0x5C}, {"fdiv", 0x5E}};
constexpr std::pair<std::string_view, int> kFloatTests[] = {{"oeq", 0},  {"une", 4},  {"olt", 17}, {"ole", 18},
                                                            {"ogt", 30}, {"oge", 29}, {"uno", 3}};
constexpr std::pair<std::string_view, int> kRoundings[] = {{"rint", 8}, {"floor", 9}, {"ceil", 10}, {"trunc", 11}};

// For lanes of 4 bytes, and of 8.
using BySize = std::array<Vex, 2>;
constexpr BySize kSubtract = {{{1, 1, 0xFA}, {1, 1, 0xFB}}}, kShiftLeft = {{{1, 2, 0x47}, {1, 2, 0x47, 1}}},
                 kShiftRight = {{{1, 2, 0x45}, {1, 2, 0x45, 1}}}, kEqual = {{{1, 1, 0x76}, {1, 2, 0x29}}},
                 kGreater = {{{1, 1, 0x66}, {1, 2, 0x37}}}, kBroadcast = {{{1, 2, 0x58}, {1, 2, 0x59}}};
constexpr std::pair<std::string_view, BySize> kIntegerInstructions[] = {{"add", {{{1, 1, 0xFE}, {1, 1, 0xD4}}}},
                                                                        {"sub", kSubtract},
                                                                        {"and", {kAnd, kAnd}},
                                                                        {"or", {kOr, kOr}},
                                                                        {"xor", {kXor, kXor}},
                                                                        {"shl", kShiftLeft},
                                                                        {"lshr", kShiftRight},
                                                                        {"ashr", {{{1, 2, 0x46}}}},
                                                                        {"mul", {{{1, 2, 0x40}}}},
                                                                        {"smin", {{{1, 2, 0x39}}}},
                                                                        {"smax", {{{1, 2, 0x3D}}}},
                                                                        {"umin", {{{1, 2, 0x3B}}}},
                                                                        {"umax", {{{1, 2, 0x3F}}}}};

struct Conversion {
  std::string_view name;
  int32_t from_bytes, to_bytes;
  Vex instruction;
};

constexpr Conversion kConversions[] = {
    {"sitofp", 4, 4, {0, 1, 0x5B}},  {"fptosi", 4, 4, {2, 1, 0x5B}}, {"sext", 4, 8, kSignExtend},
    {"zext", 4, 8, {1, 2, 0x35}},    {"fpext", 4, 8, {0, 1, 0x5A}},  {"sitofp", 4, 8, {2, 1, 0xE6}},
    {"fptrunc", 8, 4, {1, 1, 0x5A}}, {"fptosi", 8, 4, {1, 1, 0xE6}}, {"sext", 1, 4, {1, 2, 0x21}},
    {"zext", 1, 4, {1, 2, 0x31}},    {"sext", 2, 4, {1, 2, 0x23}},   {"zext", 2, 4, {1, 2, 0x33}}};

}  // namespace

Writer::Writer() {
  // push rbx, rbp and a word that aligns the stack; mov rbx, rdi; lea rbp, [rip + data]
  put({0x53, 0x55, 0x50}), word({0x8B}, kFrame, kRdi), put({0x48, 0x8D, 0x2D}), put32(0);
  data_reference_ = position();
}

void Writer::leave() {
  registers_.clear();
  // vzeroupper; pop what the entry pushed; ret
  put({0xC5, 0xF8, 0x77, 0x58, 0x5D, 0x5B, 0xC3});
}

std::vector<uint8_t> Writer::finish() {
  const int32_t start = (position() + sizeof(Lanes) - 1) / sizeof(Lanes) * sizeof(Lanes);
  aim(data_reference_, start);
  code_.resize(start);
  const auto* bytes = reinterpret_cast<const uint8_t*>(data_.data());
  code_.insert(code_.end(), bytes, bytes + data_.size() * sizeof(Lanes));
  return std::move(code_);
}

Place Writer::data(const Lanes& lanes) {
  const auto [entry, is_new] = data_offsets_.try_emplace(lanes, data_.size() * sizeof(Lanes));
  if (is_new) data_.push_back(lanes);
  return {kData, entry->second};
}

Place Writer::repeated(int64_t number, int32_t lane_bytes) {
  Lanes lanes;
  for (int i = 0; i < 8; ++i) lanes[i] = lane_bytes == 8 && i % 2 ? number >> 32 : number;
  return data(lanes);
}

Place Writer::first_lanes(int32_t count) {
  Lanes lanes;
  for (int i = 0; i < 8; ++i) lanes[i] = -(i < count);
  return data(lanes);
}

void Writer::call(const Step& step) {
  static_assert(sizeof(Step) <= sizeof(Lanes));
  registers_.clear();
  word({0x8D}, kRdi, {kData, static_cast<int32_t>(data_.size() * sizeof(Lanes))}), word({0x8B}, kRsi, kFrame);
  std::memcpy(data_.emplace_back().data(), &step, sizeof(step));
  // vzeroupper; call [rdi]
  put({0xC5, 0xF8, 0x77, 0xFF, 0x17});
}

int32_t Writer::branch(int32_t mask) {
  registers_.clear();
  read_word(kRax, mask, 4), word({0x85}, kRax, kRax);
  return jump_if(kNotZero);
}

int32_t Writer::jump() {
  registers_.clear();
  put({0xE9}), put32(0);
  return position();
}

// Moving data.

void Writer::read_word(Word to, int32_t at, int32_t bytes, bool is_signed) {
  load_word(to, registers_.in_memory(at, bytes), bytes, is_signed);
}

void Writer::copy(Place to, Place from, int32_t bytes) {
  for (int32_t size; bytes > 0; bytes -= size, to.offset += size, from.offset += size) {
    size = std::min<int32_t>(std::bit_floor<uint32_t>(bytes), kPieceBytes);
    if (size > 8) load_vector(kSpare, from, size), store_vector(to, kSpare, size);
    if (size <= 8) load_word(kRcx, from, size), store_word(to, kRcx, size);
  }
}

// `visit` gets the offset and the size of each piece.
void Writer::pieces(Type type, auto visit) {
  for (int32_t offset = 0; offset < type.padded_bytes(); offset += kPieceBytes) visit(offset, piece_bytes(type));
}

void Writer::move(int32_t to, int32_t from, int32_t bytes) {
  for (int32_t offset = 0; offset < bytes; offset += kPieceBytes) {
    const int32_t size = std::min(bytes - offset, kPieceBytes);
    if (is_one_move(size) && registers_.holds(from + offset, size)) {
      const int source = registers_.read(from + offset, size);
      vector(kMove, size, registers_.write(to + offset, size), 0, source);
    } else {
      copy({kFrame, to + offset}, registers_.in_memory(from + offset, size), size);
    }
  }
}

void Writer::load(Typed to, int32_t pointer) {
  const int32_t total = to.type.lanes * to.type.lane_bytes();
  read_word(kRax, pointer, 8);
  if (is_word(to.type) || !fills_registers(to.type)) return copy({kFrame, to.at}, {kRax, 0}, total);
  pieces(to.type, [&](int32_t offset, int32_t bytes) {
    const int32_t used = std::min(total - offset, bytes);
    if (used <= 0) return;
    const int loaded = registers_.write(to.at + offset, bytes);
    if (is_one_move(used)) return load_vector(loaded, {kRax, offset}, used);
    load_vector(kSpare, first_lanes(used / 4), bytes);
    vector(kMaskedLoad, bytes, loaded, kSpare, {kRax, offset});
  });
}

void Writer::store(Typed from, int32_t pointer) {
  const int32_t total = from.type.lanes * from.type.lane_bytes();
  read_word(kRax, pointer, 8);
  for (int32_t offset = 0; offset < total; offset += kPieceBytes) {
    const int32_t at = from.at + offset, used = std::min(total - offset, kPieceBytes);
    if (is_one_move(used) && registers_.holds(at, used)) {
      store_vector({kRax, offset}, registers_.read(at, used), used);
    } else {
      copy({kRax, offset}, registers_.in_memory(at, used), used);
    }
  }
}

void Writer::offset(int32_t to, int32_t pointer, Typed index, int32_t size) {
  read_word(kRax, pointer, 8), read_word(kRcx, index.at, index.type.lane_bytes(), true);
  // lea rax, [rax + rcx * size]
  put({0x48, 0x8D, 0x04, std::countr_zero<uint32_t>(size) << 6 | kRcx << 3 | kRax});
  forget(to, 8), store_word({kFrame, to}, kRax, 8);
}

// The register with the mask of a piece of a value, in lanes as wide as the value's.
int Writer::mask_for(Type type, int32_t mask, int32_t offset, int32_t bytes) {
  if (type.lane_bytes() == 4) return registers_.read(mask + offset, bytes);
  vector(kSignExtend, bytes, kSpare, 0, registers_.read(mask + offset / 2, bytes / 2));
  return kSpare;
}

// Likewise, with the spare lanes clear.
int Writer::exact_mask_for(Type type, int32_t mask, int32_t offset, int32_t bytes) {
  const int32_t used = type.lanes * type.lane_bytes() - offset, found = mask_for(type, mask, offset, bytes);
  if (used >= std::max(bytes, 16)) return found;
  vector(kAnd, bytes, kSpare, found, first_lanes(used / 4));
  return kSpare;
}

bool Writer::masked_load(Typed to, int32_t pointer, int32_t mask) {
  if (!fills_registers(to.type)) return false;
  read_word(kRax, pointer, 8);
  pieces(to.type, [&](int32_t offset, int32_t bytes) {
    const int chosen = exact_mask_for(to.type, mask, offset, bytes);
    vector(kMaskedLoad, bytes, registers_.write(to.at + offset, bytes), chosen, {kRax, offset});
  });
  return true;
}

bool Writer::masked_store(Typed from, int32_t pointer, int32_t mask) {
  if (!fills_registers(from.type)) return false;
  read_word(kRax, pointer, 8);
  pieces(from.type, [&](int32_t offset, int32_t bytes) {
    const int chosen = exact_mask_for(from.type, mask, offset, bytes),
              stored = registers_.read(from.at + offset, bytes);
    // Most masks are full, and on AMD's CPUs a masked store takes as long as twenty plain ones.
    vector(kTestSigns, bytes, chosen, 0, repeated(-1, 4));
    const int32_t if_full = jump_if(kCarry);
    vector(kMaskedStore, bytes, stored, chosen, {kRax, offset});
    const int32_t if_partial = jump_if(kNoCarry);
    aim(if_full, position()), store_vector({kRax, offset}, stored, bytes), aim(if_partial, position());
  });
  return true;
}

bool Writer::splat(Typed to, int32_t scalar) {
  if (!fills_registers(to.type)) return false;
  pieces(to.type, [&](int32_t offset, int32_t bytes) {
    const int source = registers_.read(scalar, to.type.lane_bytes());
    vector(kBroadcast[to.type.lane_bytes() == 8], bytes, registers_.write(to.at + offset, bytes), 0, source);
  });
  return true;
}

// A piece is a blend of the pieces that it draws on, each permuted in units of 4 bytes.
bool Writer::permutation(Typed to, std::span<const int64_t> places, Typed a, Typed b) {
  if (!fills_registers(to.type)) return false;
  struct Source {
    int32_t at, bytes, chosen = 0, packed = 0;
    bool is_moved = false;
    Lanes picks = {};
  };
  const int32_t size = to.type.lane_bytes();
  pieces(to.type, [&](int32_t offset, int32_t bytes) {
    std::vector<Source> sources;
    for (int32_t unit = 0; 4 * unit < std::min(bytes, to.type.lanes * size - offset); ++unit) {
      const int32_t place = places[(offset + 4 * unit) / size] + 4 * unit % size;
      const Typed& owner = place >= a.at && place < a.at + a.type.padded_bytes() ? a : b;
      const int32_t within = (place - owner.at) % piece_bytes(owner.type), pick = within / 4;
      auto source = std::ranges::find(sources, place - within, &Source::at);
      if (source == sources.end()) source = sources.insert(source, {place - within, piece_bytes(owner.type)});
      source->chosen |= 1 << unit, source->packed |= (pick & 3) << 2 * unit, source->is_moved |= pick != unit;
      source->picks[unit] = pick;
    }
    const int result = registers_.write(to.at + offset, bytes);
    for (const Source& source : sources) {
      const bool is_first = &source == sources.data();
      const int held = registers_.read(source.at, source.bytes), moved = is_first ? result : kSpare;
      if (!source.is_moved) {
        if (is_first) vector(kMove, bytes, result, 0, held);
      } else if (std::max(bytes, source.bytes) <= 16) {
        vector(kShuffle, 16, moved, 0, held, source.packed);
      } else {
        load_vector(kSpare, data(source.picks), 32), vector(kPermute, 32, moved, kSpare, held);
      }
      if (!is_first) vector(kBlend, bytes, result, result, source.is_moved ? moved : held, source.chosen);
    }
  });
  return true;
}

void Writer::any(int32_t to, Typed mask) {
  word({0x33}, kRax, kRax);
  pieces(mask.type, [&](int32_t offset, int32_t bytes) {
    vector(kSigns, bytes, kRcx, 0, exact_mask_for(mask.type, mask.at, offset, bytes)), word({0x0B}, kRax, kRcx);
  });
  // neg rax; sbb rax, rax
  word({0xF7}, 3, kRax), word({0x1B}, kRax, kRax), store_word({kFrame, to}, kRax, 4);
}

// Arithmetic.

bool Writer::lanewise(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c) {
  // Only the instructions that have a step for masks keep a lane's bits all alike.
  if (type.element == Element::kMask && !interpreter::lanewise(name, type)) return false;
  if (is_word(type)) return on_words(name, type.lane_bytes(), to, a, b, c);
  if (!fills_registers(type)) return false;
  if (name != "select")
    return type.is_float() ? on_floats(name, type, to, a, b, c) : on_integers(name, type, to, a, b, c);
  pieces(type, [&](int32_t offset, int32_t bytes) {
    const int mask = mask_for(type, a, offset, bytes);
    const int x = registers_.read(b + offset, bytes), y = registers_.read(c + offset, bytes);
    vector(kBlendByMask, bytes, registers_.write(to + offset, bytes), y, x, mask << 4);
  });
  return true;
}

// The operands are extended to 64 bits. The builder writes no division that could trap.
bool Writer::on_words(std::string_view name, int32_t bytes, int32_t to, int32_t a, int32_t b, int32_t c) {
  const auto read = [&](bool is_signed) { read_word(kRax, a, bytes, is_signed), read_word(kRcx, b, bytes, is_signed); };
  const bool is_signed = name[0] == 's';
  Word result = kRax;
  if (const int* opcode = look_up(kWordOpcodes, name)) {
    read(false), word({*opcode}, kRax, kRcx);
  } else if (name == "mul") {
    read(false), word({0x0F, 0xAF}, kRax, kRcx);
  } else if (const int* condition = look_up(kConditions, name)) {
    read(is_signed), word({0x3B}, kRax, kRcx);
    if (name[1] == 'm') {
      word({0x0F, 0x40 | *condition}, kRax, kRcx);
    } else {
      word({0x0F, 0x90 | *condition}, 0, kRax), load_word(kRax, kRax, 1), word({0xF7}, 3, kRax), bytes = 4;
    }
  } else if (name == "select") {
    read_word(kRdx, a, 4), read_word(kRax, b, bytes), read_word(kRcx, c, bytes);
    word({0x85}, kRdx, kRdx), word({0x0F, 0x44}, kRax, kRcx);
  } else if (const int* shift = look_up(kWordShifts, name)) {
    read(name == "ashr"), word({0xD3}, *shift, kRax);
  } else if (name == "fshl" && bytes >= 4) {
    read_word(kRax, a, bytes), read_word(kRdx, b, bytes), read_word(kRcx, c, bytes);
    // shld rax, rdx, cl
    put({bytes == 8 ? 0x48 : 0x40, 0x0F, 0xA5, 0xD0});
  } else if (const Word* part = look_up(kWordDivisions, name)) {
    read(is_signed), is_signed ? put({0x48, 0x99}) : word({0x33}, kRdx, kRdx), word({0xF7}, 6 + is_signed, kRcx);
    result = *part;
  } else {
    return false;
  }
  forget(to, bytes), store_word({kFrame, to}, result, bytes);
  return true;
}

// Lanes of 4 bytes from those of 8. `make_half` puts what comes of a piece into the low half of a register.
void Writer::narrow(Type wide, int32_t to, auto make_half) {
  pieces({Element::kI32, wide.lanes}, [&](int32_t offset, int32_t bytes) {
    const int result = registers_.write(to + offset, bytes);
    make_half(result, 2 * offset, piece_bytes(wide));
    if (bytes < kPieceBytes) return;
    make_half(kSpare, 2 * offset + kPieceBytes, kPieceBytes);
    vector(kInsertHalf, 32, result, result, kSpare, 1);
  });
}

void Writer::low_words(int to, int from) {
  vector(kExtractHalf, 32, from, 0, kOtherSpare, 1), vector(kShuffleTwo, 16, to, from, kOtherSpare, 0x88);
}

// `test` makes a mask of two registers, in lanes as wide as theirs.
void Writer::compare(Type type, int32_t to, int32_t a, int32_t b, auto test) {
  if (type.lane_bytes() == 8) {
    return narrow(type, to, [&](int result, int32_t offset, int32_t bytes) {
      const int x = registers_.read(a + offset, bytes), y = registers_.read(b + offset, bytes);
      test(bytes, result, x, y);
      if (type.lanes > 1) low_words(result, result);
    });
  }
  pieces(type, [&](int32_t offset, int32_t bytes) {
    const int x = registers_.read(a + offset, bytes), y = registers_.read(b + offset, bytes);
    test(bytes, registers_.write(to + offset, bytes), x, y);
  });
}

bool Writer::on_floats(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c) {
  const uint8_t is_wide = type.lane_bytes() == 8;
  const auto each = [&](auto write) {
    pieces(type, [&](int32_t offset, int32_t bytes) {
      const int x = registers_.read(a + offset, bytes), y = registers_.read(b + offset, bytes);
      const int z = registers_.read(c + offset, bytes);
      write(bytes, registers_.write(to + offset, bytes), x, y, z);
    });
    return true;
  };
  const auto with_bits = [&](Vex instruction, int64_t bits) {
    return each([&](int32_t n, int r, int x, int, int) { vector(instruction, n, r, x, repeated(bits, 4 << is_wide)); });
  };
  if (const uint8_t* opcode = look_up(kFloatOpcodes, name)) {
    return each([&](int32_t n, int r, int x, int y, int) { vector({is_wide, 1, *opcode}, n, r, x, y); });
  }
  if (name == "fma") {
    return each([&](int32_t n, int r, int x, int y, int z) {
      vector(kMove, n, r, 0, z), vector({1, 2, 0xB8, is_wide}, n, r, x, y);
    });
  }
  if (const int* test = look_up(kFloatTests, name)) {
    compare(type, to, a, b, [&](int32_t n, int r, int x, int y) { vector({is_wide, 1, 0xC2}, n, r, x, y, *test); });
    return true;
  }
  if (const int* mode = look_up(kRoundings, name)) {
    return each([&](int32_t n, int r, int x, int, int) { vector({1, 3, uint8_t(8 + is_wide)}, n, r, 0, x, *mode); });
  }
  if (name == "sqrt") return each([&](int32_t n, int r, int x, int, int) { vector({is_wide, 1, 0x51}, n, r, 0, x); });
  if (name == "fneg") return with_bits(kXor, sign_bit(type));
  if (name == "fabs") return with_bits(kAnd, ~sign_bit(type));
  const Place magnitude = repeated(~sign_bit(type), type.lane_bytes());
  if (name == "copysign") {
    return each([&](int32_t n, int r, int x, int y, int) {
      vector(kXor, n, r, x, y), vector(kAnd, n, r, r, magnitude), vector(kXor, n, r, r, y);
    });
  }
  return name == "flush" && each([&](int32_t n, int r, int x, int, int) {
           vector({is_wide, 1, 0xC2}, n, r, x, repeated(0, 4), 0), vector(kAnd, n, r, r, magnitude);
           vector(kAndNot, n, r, r, x);
         });
}

bool Writer::on_integers(std::string_view name, Type type, int32_t to, int32_t a, int32_t b, int32_t c) {
  const int32_t size = type.lane_bytes(), is_wide = size == 8;
  const BySize* plain = look_up(kIntegerInstructions, name);
  if (plain ? !(*plain)[is_wide] : name != "fshl") return !plain && compare_integers(name, type, to, a, b);
  pieces(type, [&](int32_t offset, int32_t n) {
    const int x = registers_.read(a + offset, n), y = registers_.read(b + offset, n);
    const int z = registers_.read(c + offset, n), r = registers_.write(to + offset, n);
    if (plain) return vector((*plain)[is_wide], n, r, x, y);
    vector(kAnd, n, kSpare, z, repeated(8 * size - 1, size)), vector(kShiftLeft[is_wide], n, r, x, kSpare);
    load_vector(kOtherSpare, repeated(8 * size, size), 32), vector(kSubtract[is_wide], n, kSpare, kOtherSpare, kSpare);
    vector(kShiftRight[is_wide], n, kSpare, y, kSpare), vector(kOr, n, r, r, kSpare);
  });
  return true;
}

// The CPU has only equality and the signed "greater".
bool Writer::compare_integers(std::string_view name, Type type, int32_t to, int32_t a, int32_t b) {
  if (!look_up(kConditions, name)) return false;
  const int32_t size = type.lane_bytes();
  if (name.ends_with("lt") || name.ends_with("ge")) std::swap(a, b);
  compare(type, to, a, b, [&](int32_t n, int r, int x, int y) {
    if (name[0] == 'u') {
      vector(kXor, n, kOtherSpare, y, repeated(sign_bit(type), size)), y = kOtherSpare;
      vector(kXor, n, r, x, repeated(sign_bit(type), size)), x = r;
    }
    vector((name.size() == 2 ? kEqual : kGreater)[size == 8], n, r, x, y);
    if (name.ends_with('e')) vector(kXor, n, r, r, repeated(-1, 4));
  });
  return true;
}

void Writer::convert_word(bool is_signed, Typed from, Typed to) {
  const bool makes_mask = to.type.element == Element::kMask;
  read_word(kRax, from.at, from.type.lane_bytes(), is_signed);
  if (makes_mask || (from.type.element == Element::kMask && !is_signed)) word({0x83}, 4, kRax), put({1});
  if (makes_mask) word({0xF7}, 3, kRax);
  store_word({kFrame, to.at}, kRax, to.type.lane_bytes());
}

bool Writer::conversion(std::string_view name, Typed from, Typed to) {
  if (is_word(from.type) && is_word(to.type)) return convert_word(name == "sext", from, to), true;
  const int32_t from_size = from.type.lane_bytes(), to_size = to.type.lane_bytes();
  if (to.type.element == Element::kMask || (from.type.element == Element::kMask && name != "sext")) return false;
  const bool is_cut = name == "trunc" && to_size == 4;
  const Conversion* found = std::ranges::find_if(kConversions, [&](const Conversion& x) {
    return x.name == name && x.from_bytes == from_size && x.to_bytes == to_size;
  });
  if (found == std::end(kConversions) && !is_cut) return false;
  if (from_size > to_size) {
    narrow(from.type, to.at, [&](int result, int32_t offset, int32_t bytes) {
      const int source = registers_.read(from.at + offset, bytes);
      is_cut ? low_words(result, source) : vector(found->instruction, bytes, result, 0, source);
    });
    return true;
  }
  pieces(to.type, [&](int32_t offset, int32_t bytes) {
    const int source = registers_.read(from.at + offset * from_size / to_size, bytes * from_size / to_size);
    vector(found->instruction, bytes, registers_.write(to.at + offset, bytes), 0, source);
  });
  return true;
}

}  // namespace keel::interpreter
