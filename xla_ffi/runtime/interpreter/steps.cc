#include "xla_ffi/runtime/interpreter/steps.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <tuple>
#include <type_traits>

#ifdef __x86_64__
#define KEEL_STEP [[gnu::target("avx2,fma")]]
#else
#define KEEL_STEP
#endif

namespace keel::interpreter {
namespace {

using Mask = int32_t;

template <typename T>
[[gnu::always_inline]] inline T get(const std::byte* from, int lane = 0) {
  T value;
  std::memcpy(&value, from + lane * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
[[gnu::always_inline]] inline void put(std::byte* to, T value, int lane = 0) {
  std::memcpy(to + lane * sizeof(T), &value, sizeof(T));
}

template <typename T>
constexpr unsigned kWidth = 8 * sizeof(T);

template <int kBlock, typename R, typename A, typename B, typename F>
[[gnu::always_inline]] inline void map_block(std::byte* __restrict to, const std::byte* __restrict a,
                                             const std::byte* __restrict b, const std::byte* __restrict c) {
#pragma GCC unroll 1
  for (int i = 0; i < kBlock; ++i) put<R>(to, F{}(get<A>(a, i), get<B>(b, i), get<B>(c, i)), i);
}

template <int kBlock, typename R, typename A, typename B, typename F>
KEEL_STEP void map(const Step* step, std::byte* frame) {
  constexpr bool kIsOnce = kBlock < 8 && std::min({sizeof(R), sizeof(A), sizeof(B)}) >= 4;
  const Step own = *step;
  int64_t lane = 0;
  do {
    map_block<kBlock, R, A, B, F>(frame + own.to + lane * sizeof(R), frame + own.a + lane * sizeof(A),
                                  frame + own.b + lane * sizeof(B), frame + own.c + lane * sizeof(B));
  } while (!kIsOnce && (lane += kBlock) < own.count);
}

// Narrow types are rare, and go lane by lane.
template <typename R, typename A, typename B, typename F>
Run map_of(Type type, F) {
  if constexpr (std::min({sizeof(R), sizeof(A), sizeof(B)}) >= 4) {
    if (type.block() > 1) return type.block() == 4 ? map<4, R, A, B, F> : map<8, R, A, B, F>;
  }
  return map<1, R, A, B, F>;
}

// These call `make` with a value of the lanes' type.
Run with_float(Type type, auto make) {
  return type.element == Element::kF32 ? make(float{}) : type.element == Element::kF64 ? make(double{}) : nullptr;
}

Run with_unsigned(Type type, auto make) {
  const int32_t bytes = type.lane_bytes();
  return bytes == 1 ? make(uint8_t{}) : bytes == 2 ? make(uint16_t{}) : bytes == 4 ? make(0u) : make(uint64_t{});
}

Run with_signed(Type type, auto make) {
  return with_unsigned(type, [&]<typename T>(T) { return make(std::make_signed_t<T>{}); });
}

auto same(Type type, auto function) {
  return [=]<typename T>(T) { return map_of<T, T, T>(type, function); };
}

template <typename F>
auto test(Type type, F) {
  return
      [=]<typename T>(T) { return map_of<Mask, T, T>(type, [](T a, T b, T) -> Mask { return F{}(a, b) ? -1 : 0; }); };
}

// Where LLVM's result is poison, as in a spare lane, any will do that neither traps nor is undefined in C++.
Run integer_map(std::string_view name, Type type) {
  const auto map = [&](auto function) { return with_unsigned(type, same(type, function)); };
  const auto signed_map = [&](auto function) { return with_signed(type, same(type, function)); };
  const auto compare = [&](auto function) { return with_unsigned(type, test(type, function)); };
  const auto signed_compare = [&](auto function) { return with_signed(type, test(type, function)); };
  const auto less = [](auto a, auto b) { return a < b; };
  const auto at_most = [](auto a, auto b) { return a <= b; };
  const auto greater = [](auto a, auto b) { return a > b; };
  const auto at_least = [](auto a, auto b) { return a >= b; };
  const auto smaller = [](auto a, auto b, auto) { return a < b ? a : b; };
  const auto larger = [](auto a, auto b, auto) { return a > b ? a : b; };
  if (name == "index")
    return map_of<uint64_t, uint64_t, uint64_t>(type, [](auto a, auto b, auto c) { return a + b * c; });
  if (name == "and") return map([](auto a, auto b, auto) { return a & b; });
  if (name == "or") return map([](auto a, auto b, auto) { return a | b; });
  if (name == "xor") return map([](auto a, auto b, auto) { return a ^ b; });
  if (name == "eq") return compare([](auto a, auto b) { return a == b; });
  if (name == "ne") return compare([](auto a, auto b) { return a != b; });
  if (name == "slt") return signed_compare(less);
  if (name == "sle") return signed_compare(at_most);
  if (name == "sgt") return signed_compare(greater);
  if (name == "sge") return signed_compare(at_least);
  if (name == "ult") return compare(less);
  if (name == "ule") return compare(at_most);
  if (name == "ugt") return compare(greater);
  if (name == "uge") return compare(at_least);
  if (name == "smin") return signed_map(smaller);
  if (name == "smax") return signed_map(larger);
  if (name == "umin") return map(smaller);
  if (name == "umax") return map(larger);
  if (type.element == Element::kMask) return nullptr;
  if (name == "add") return map([](auto a, auto b, auto) { return a + b; });
  if (name == "sub") return map([](auto a, auto b, auto) { return a - b; });
  if (name == "mul") return map([](auto a, auto b, auto) { return 1u * a * b; });
  if (name == "shl") return map([]<typename T>(T a, T b, T) { return 1u * a << b % kWidth<T>; });
  if (name == "lshr") return map([]<typename T>(T a, T b, T) { return a >> b % kWidth<T>; });
  if (name == "ashr") return signed_map([]<typename T>(T a, T b, T) { return a >> (b & (kWidth<T> - 1)); });
  if (name == "udiv") return map([]<typename T>(T a, T b, T) { return b ? T(a / b) : b; });
  if (name == "urem") return map([]<typename T>(T a, T b, T) { return b ? T(a % b) : b; });
  if (name == "sdiv") return signed_map([]<typename T>(T a, T b, T) { return b && ~b ? T(a / b) : T(1ull * a * b); });
  if (name == "srem") return signed_map([]<typename T>(T a, T b, T) { return b && ~b ? T(a % b) : T(0); });
  if (name == "abs") return map([]<typename T>(T a, T, T) { return a >> (kWidth<T> - 1) ? T(-a) : a; });
  if (name == "ctpop") return map([](auto a, auto, auto) { return std::popcount(a); });
  if (name == "ctlz") return map([](auto a, auto, auto) { return std::countl_zero(a); });
  if (name == "cttz") return map([](auto a, auto, auto) { return std::countr_zero(a); });
  if (name != "fshl") return nullptr;
  return map([]<typename T>(T a, T b, T c) { return 1u * a << c % kWidth<T> | b >> 1 >> (~c & (kWidth<T> - 1)); });
}

template <int kBlock, typename T>
KEEL_STEP void permute(const Step* step, std::byte* frame) {
  const Step own = *step;
  int lane = 0;
  do {
    T block[kBlock];
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; ++i) block[i] = get<T>(frame + get<int32_t>(frame + own.a, lane + i));
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; ++i) put(frame + own.to + lane * sizeof(T), block[i], i);
  } while (kBlock == 8 && (lane += kBlock) < own.count);
}

template <int kBlock, typename T>
KEEL_STEP void repeat(const Step* step, std::byte* frame) {
  const Step own = *step;
  const T value = get<T>(frame + own.a);
  int lane = 0;
  do {
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; ++i) put(frame + own.to + lane * sizeof(T), value, i);
  } while (kBlock == 8 && (lane += kBlock) < own.count);
}

template <typename T>
void extract(const Step* step, std::byte* frame) {
  put(frame + step->to, get<T>(frame + step->a, std::min<uint64_t>(get<uint64_t>(frame + step->b), step->count - 1)));
}

template <typename T, bool kIsDense, bool kStores>
void masked(const Step* step, std::byte* frame) {
  const Step own = *step;
  for (int lane = 0; lane < own.count; ++lane) {
    T value = get<T>(frame + own.b, lane);
    if (get<Mask>(frame + own.c, lane)) {
      std::byte* pointer = get<std::byte*>(frame + own.a, kIsDense ? 0 : lane);
      if (kStores) put(pointer, value, kIsDense ? lane : 0);
      if (!kStores) value = get<T>(pointer, kIsDense ? lane : 0);
    }
    if (!kStores) put(frame + own.to, value, lane);
  }
}

// A function of one argument ignores the register of a second.
template <typename T>
void call_library(const Step* step, std::byte* frame) {
  put(frame + step->to, get<T (*)(T, T)>(frame + step->a)(get<T>(frame + step->b), get<T>(frame + step->c)));
}

}  // namespace

bool has_steps() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

Run lanewise(std::string_view name, Type type) {
  if (name != "select") return type.is_float() ? nullptr : integer_map(name, type);
  return with_unsigned(type, [&]<typename T>(T) {
    return map_of<T, Mask, T>(type, [](Mask a, T b, T c) { return (b & a) | (c & ~T(a)); });
  });
}

Run conversion(std::string_view name, Type from, Type to) {
  const auto cast = [&]<typename A>(A) {
    return [&]<typename R>(R) { return map_of<R, A, A>(to, [](A a, A, A) { return static_cast<R>(a); }); };
  };
  const auto to_float = [&](auto a) { return with_float(to, cast(a)); };
  const auto to_unsigned = [&](auto a) { return with_unsigned(to, cast(a)); };
  if (to.element == Element::kMask) {
    if (name != "trunc") return nullptr;
    return with_unsigned(from,
                         [&]<typename A>(A) { return map_of<Mask, A, A>(to, [](A a, A, A) { return -(a & 1); }); });
  }
  if (from.element == Element::kMask && (name == "zext" || name == "uitofp")) {
    const auto bit = [&]<typename R>(R) { return map_of<R, Mask, Mask>(to, [](Mask a, Mask, Mask) { return a & 1; }); };
    return to.is_float() ? with_float(to, bit) : with_unsigned(to, bit);
  }
  if (name == "sext") return with_signed(from, to_unsigned);
  if (name == "zext" || name == "trunc") return with_unsigned(from, to_unsigned);
  if (name == "sitofp") return with_signed(from, to_float);
  if (name == "uitofp") return with_unsigned(from, to_float);
  if (name == "fpext" || name == "fptrunc") return with_float(from, to_float);
  if (name == "fptoui") return with_float(from, to_unsigned);
  return name == "fptosi" ? with_float(from, [&](auto a) { return with_signed(to, cast(a)); }) : nullptr;
}

Run permutation(Type type) {
  return with_unsigned(type, [&]<typename T>(T) { return type.block() == 4 ? permute<4, T> : permute<8, T>; });
}

Run splat(Type type) {
  return with_unsigned(type, [&]<typename T>(T) { return type.block() == 4 ? repeat<4, T> : repeat<8, T>; });
}

Run extraction(Type type) {
  return with_unsigned(type, []<typename T>(T) -> Run { return extract<T>; });
}

Run masked_load(Type type, bool is_dense) {
  return with_unsigned(type,
                       [&]<typename T>(T) { return is_dense ? masked<T, true, false> : masked<T, false, false>; });
}

Run masked_store(Type type, bool is_dense) {
  return with_unsigned(type, [&]<typename T>(T) { return is_dense ? masked<T, true, true> : masked<T, false, true>; });
}

Run library_call(Type type) {
  return with_float(type, []<typename T>(T) -> Run { return call_library<T>; });
}

void poll(const Step* step, std::byte* frame) {
  put(frame + step->to, std::atomic_ref(*get<uint8_t*>(frame + step->a)).load(std::memory_order_relaxed));
}

void mask_bits(const Step* step, std::byte* frame) {
  uint64_t bits = 0;
  for (int lane = 0; lane < step->count; ++lane) bits |= uint64_t{get<Mask>(frame + step->a, lane) != 0} << lane;
  put(frame + step->to, bits);
}

void address_of(const Step* step, std::byte* frame) { put(frame + step->to, frame + step->a); }

void call(const Step* step, std::byte* frame) {
  const auto address = get<uintptr_t>(frame + step->a);
  std::array<int32_t, kMostWords> arguments;
  std::memcpy(arguments.data(), frame + step->b, step->count * sizeof(int32_t));
  if (const Function* callee = Function::at(address)) return callee->call(frame, arguments.data(), frame + step->to);
  // The caller removes what it has pushed, so a procedure may be given more words than it takes.
  std::array<uint64_t, kMostWords> words = {};
  for (int i = 0; i < step->count; ++i) words[i] = get<uint64_t>(frame + arguments[i]);
  std::apply([&](auto... word) { reinterpret_cast<void (*)(decltype(word)...)>(address)(word...); }, words);
}

}  // namespace keel::interpreter
