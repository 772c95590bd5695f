// The numbers that linear algebra is written over, and their vectors.
//
// A number type N is float or double; a vector of them, with one matrix of a batch in each lane; or a Complex of any of
// these. A Pack<N> is what one step of an inner loop works on: neighbouring numbers of one matrix, with real and
// imaginary parts interleaved, or a single number in lanes. So one algorithm serves a matrix and a batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

// Code between these two needs fused multiply-adds. Unlike that of wide.h it has no copy for older CPUs, which get
// LAPACK, and it need not be inlined into one function. Other headers must be included before.
#if defined(__aarch64__)
#include <arm_neon.h>
#define KEEL_BEGIN_FMA
#define KEEL_END_FMA
#elif defined(__clang__)
#include <immintrin.h>
#define KEEL_BEGIN_FMA _Pragma("clang attribute push(__attribute__((target(\"avx2,fma\"))), apply_to = function)")
#define KEEL_END_FMA _Pragma("clang attribute pop")
#else
#include <immintrin.h>
#define KEEL_BEGIN_FMA _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,fma\")")
#define KEEL_END_FMA _Pragma("GCC pop_options")
#endif

#define KEEL_INLINE [[gnu::always_inline]] inline
// For loops over arrays that must stay in registers.
#define KEEL_UNROLL _Pragma("GCC unroll 8")

KEEL_BEGIN_FMA
namespace keel::linalg {

#if defined(__aarch64__)
using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));
// c - a * b, rounded once.
KEEL_INLINE Floats less(Floats c, Floats a, Floats b) {
  return (Floats)vfmsq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
KEEL_INLINE Doubles less(Doubles c, Doubles a, Doubles b) {
  return (Doubles)vfmsq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
}
KEEL_INLINE Floats root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
KEEL_INLINE Doubles root(Doubles x) { return (Doubles)vsqrtq_f64((float64x2_t)x); }
KEEL_INLINE bool any(auto mask) { return vmaxvq_u32((uint32x4_t)mask); }
#else
using Floats = float __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));
// c - a * b, rounded once.
KEEL_INLINE Floats less(Floats c, Floats a, Floats b) { return _mm256_fnmadd_ps(a, b, c); }
KEEL_INLINE Doubles less(Doubles c, Doubles a, Doubles b) { return _mm256_fnmadd_pd(a, b, c); }
KEEL_INLINE Floats root(Floats x) { return _mm256_sqrt_ps(x); }
KEEL_INLINE Doubles root(Doubles x) { return _mm256_sqrt_pd(x); }
KEEL_INLINE bool any(auto mask) { return _mm256_movemask_ps((__m256)mask); }
#endif
KEEL_INLINE bool any(bool condition) { return condition; }

template <typename R>
struct Complex {
  R re, im;
};

template <typename T>
concept Float = std::is_floating_point_v<T>;
template <typename V>
concept FloatVector = std::is_same_v<V, Floats> || std::is_same_v<V, Doubles>;
template <typename R>
concept RealNumber = Float<R> || FloatVector<R>;

template <typename N>
struct Parts {
  using Real = N;
};
template <typename R>
struct Parts<Complex<R>> {
  using Real = R;
};
template <typename N>
using Real = typename Parts<N>::Real;
template <typename N>
inline constexpr bool kIsComplex = !std::is_same_v<N, Real<N>>;
template <typename N>
inline constexpr bool kInLanes = FloatVector<Real<N>>;
template <typename N>
inline constexpr bool kIsSingle = std::is_same_v<Real<N>, float> || std::is_same_v<Real<N>, Floats>;

template <typename N>
using Scalar = std::conditional_t<kIsSingle<N>, float, double>;
template <typename N>
using Vector = std::conditional_t<kIsSingle<N>, Floats, Doubles>;
// What an array in memory holds, and the same in lanes.
template <typename N>
using Element = std::conditional_t<kIsComplex<N>, Complex<Scalar<N>>, Scalar<N>>;
template <typename N>
using InLanes = std::conditional_t<kIsComplex<N>, Complex<Vector<N>>, Vector<N>>;
template <typename N>
using Pack = std::conditional_t<kInLanes<N>, N, Vector<N>>;
// The matrices that one number belongs to, and the numbers in a pack.
template <typename N>
inline constexpr int kMembers = sizeof(N) / sizeof(Element<N>);
template <typename N>
inline constexpr int kWidth = sizeof(Pack<N>) / sizeof(N);

template <RealNumber R>
KEEL_INLINE R splat(Scalar<R> x) {
  return x - R{};
}

template <RealNumber R>
KEEL_INLINE Scalar<R> lane(R x, int index) {
  if constexpr (kInLanes<R>) {
    return x[index];
  } else {
    return x;
  }
}

// Real numbers.

template <FloatVector V>
using Bits = decltype(V{} < V{});

template <Float T>
KEEL_INLINE T magnitude(T x) {
  return std::abs(x);
}
template <FloatVector V>
KEEL_INLINE V magnitude(V x) {
  return (V)((Bits<V>)x & ~(Bits<V>)splat<V>(-0.0));
}

// `size` is not negative.
template <Float T>
KEEL_INLINE T with_sign(T size, T of) {
  return std::copysign(size, of);
}
template <FloatVector V>
KEEL_INLINE V with_sign(V size, V of) {
  return (V)((Bits<V>)size | ((Bits<V>)of & (Bits<V>)splat<V>(-0.0)));
}

// Of a number that is not negative. The compiler must see that, or it prepares to set errno.
template <Float T>
KEEL_INLINE T root(T x) {
  return std::sqrt(std::abs(x));
}

// These give `x` if either is NaN.
template <RealNumber R>
KEEL_INLINE R larger(R x, R y) {
  return y > x ? y : x;
}
template <RealNumber R>
KEEL_INLINE R smaller(R x, R y) {
  return y < x ? y : x;
}

template <Float T>
KEEL_INLINE T less(T c, T a, T b) {
  return std::fma(-a, b, c);
}
template <FloatVector V>
KEEL_INLINE V less(V c, Scalar<V> a, V b) {
  return less(c, splat<V>(a), b);
}

// Lanes within a vector.

template <FloatVector V>
using LaneIndices = std::make_index_sequence<kMembers<V>>;

// Exchanges each block of `size` lanes with its neighbour.
template <size_t size, FloatVector V, size_t... i>
KEEL_INLINE V exchanged(V x, std::index_sequence<i...>) {
  return __builtin_shufflevector(x, x, (i ^ size)...);
}
template <size_t size, FloatVector V>
KEEL_INLINE V exchanged(V x) {
  return exchanged<size>(x, LaneIndices<V>{});
}

// The pack with `even` and `odd` in turn.
template <FloatVector V, size_t... i>
KEEL_INLINE V alternating(Scalar<V> even, Scalar<V> odd, std::index_sequence<i...>) {
  return V{(i % 2 ? odd : even)...};
}

// The position in a pack of the number that each lane is part of.
template <typename N, size_t... i>
KEEL_INLINE Vector<N> places(std::index_sequence<i...>) {
  return Vector<N>{Scalar<N>(i * kWidth<N> / sizeof...(i))...};
}
template <typename N>
KEEL_INLINE Vector<N> places() {
  return places<N>(LaneIndices<Vector<N>>{});
}

enum class Fold { kSum, kLargest, kSmallest };

// Gives each lane the fold of the lanes that are a multiple of `step` from it.
template <Fold how, size_t step, FloatVector V>
KEEL_INLINE V folded(V x) {
  if constexpr (step >= kMembers<V>) {
    return x;
  } else {
    const V other = exchanged<step>(x);
    return folded<how, 2 * step>(how == Fold::kSum       ? x + other
                                 : how == Fold::kLargest ? larger(x, other)
                                                         : smaller(x, other));
  }
}

// Complex numbers, and the same functions of real ones.

template <typename R>
KEEL_INLINE Complex<R> operator+(Complex<R> x, Complex<R> y) {
  return {x.re + y.re, x.im + y.im};
}
template <typename R>
KEEL_INLINE Complex<R> operator-(Complex<R> x, Complex<R> y) {
  return {x.re - y.re, x.im - y.im};
}
template <typename R>
KEEL_INLINE Complex<R> operator-(Complex<R> x) {
  return {-x.re, -x.im};
}
template <typename R>
KEEL_INLINE Complex<R> operator*(R factor, Complex<R> x) {
  return {factor * x.re, factor * x.im};
}
template <typename R>
KEEL_INLINE Complex<R> less(Complex<R> c, R a, Complex<R> b) {
  return {less(c.re, a, b.re), less(c.im, a, b.im)};
}

template <typename N>
KEEL_INLINE Real<N> real(N x) {
  if constexpr (kIsComplex<N>) {
    return x.re;
  } else {
    return x;
  }
}
template <typename N>
KEEL_INLINE Real<N> imaginary(N x) {
  if constexpr (kIsComplex<N>) {
    return x.im;
  } else {
    return N{};
  }
}
template <typename N>
KEEL_INLINE N number(Real<N> re, Real<N> im = Real<N>{}) {
  if constexpr (kIsComplex<N>) {
    return {re, im};
  } else {
    return re;
  }
}
template <typename N>
KEEL_INLINE N conjugate(N x) {
  return number<N>(real(x), -imaginary(x));
}

// LAPACK's measure of a pivot.
template <typename R>
KEEL_INLINE R magnitude(Complex<R> x) {
  return magnitude(x.re) + magnitude(x.im);
}

// total + |x|^2
template <typename N>
KEEL_INLINE Real<N> plus_square(Real<N> total, N x) {
  total = less(total, -real(x), real(x));
  return kIsComplex<N> ? less(total, -imaginary(x), imaginary(x)) : total;
}

template <typename N>
KEEL_INLINE N choose(auto condition, N then, N otherwise) {
  return number<N>(condition ? real(then) : real(otherwise), condition ? imaginary(then) : imaginary(otherwise));
}

// Smith's method, which squares nothing.
template <typename N>
KEEL_INLINE N reciprocal(N x) {
  if constexpr (kIsComplex<N>) {
    const auto is_flat = magnitude(x.re) >= magnitude(x.im);
    const Real<N> major = is_flat ? x.re : x.im, minor = is_flat ? x.im : x.re;
    const Real<N> ratio = minor / major, inverse = 1 / less(major, -minor, ratio), rest = ratio * inverse;
    return {is_flat ? inverse : rest, -(is_flat ? rest : inverse)};
  } else {
    return 1 / x;
  }
}

// i x. A vector here is a pack of complex numbers.
template <typename R>
KEEL_INLINE Complex<R> turned(Complex<R> x) {
  return {-x.im, x.re};
}
template <FloatVector V>
KEEL_INLINE V turned(V x) {
  return (V)((Bits<V>)exchanged<1>(x) ^ (Bits<V>)alternating<V>(-0.0, 0.0, LaneIndices<V>{}));
}

// Products of a number with a number or a pack.

// total - factor * x, or with the conjugate of the factor.
template <bool conjugated = false, typename N, typename P>
KEEL_INLINE P less_product(P total, N factor, P x) {
  if constexpr (kIsComplex<N>) {
    return less(less(total, factor.re, x), factor.im, conjugated ? -turned(x) : turned(x));
  } else {
    return less(total, factor, x);
  }
}

template <typename N, typename P>
KEEL_INLINE P product(N factor, P x) {
  if constexpr (kIsComplex<N>) {
    return less(factor.re * x, -factor.im, turned(x));
  } else {
    return factor * x;
  }
}

// Real numbers are divided, so that equal ones give exactly 1.
template <typename N>
struct Divisor {
  N held;

  KEEL_INLINE explicit Divisor(N x) : held(kIsComplex<N> ? reciprocal(x) : x) {}
  KEEL_INLINE Pack<N> operator()(Pack<N> x) const {
    if constexpr (kIsComplex<N>) {
      return product(held, x);
    } else {
      return x / held;
    }
  }
};

// Packs.

template <typename N>
KEEL_INLINE Pack<N> load(const N* address) {
  if constexpr (kInLanes<N>) {
    return number<N>(real(*address), imaginary(*address));
  } else {
    Pack<N> pack;
    std::memcpy(&pack, address, sizeof pack);
    return pack;
  }
}

template <typename N>
KEEL_INLINE void store(N* address, Pack<N> pack) {
  if constexpr (kInLanes<N> && kIsComplex<N>) {
    address->re = pack.re;
    address->im = pack.im;
  } else if constexpr (kInLanes<N>) {
    *address = pack;
  } else {
    // Unlike memcpy, this cannot alias the indices and pointers of the loops round it.
    typedef Scalar<N> Unaligned __attribute__((vector_size(sizeof pack), aligned(sizeof(Scalar<N>))));
    *reinterpret_cast<Unaligned*>(address) = pack;
  }
}

// The index at which the pack that holds number `index` starts.
template <typename N>
KEEL_INLINE int64_t pack_start(int64_t index) {
  return index & -int64_t{kWidth<N>};
}

// The numbers of `later` from a position on, and those of `earlier` before it.
template <typename N>
KEEL_INLINE Pack<N> joined(Pack<N> earlier, int64_t position, Pack<N> later) {
  if constexpr (kInLanes<N>) {
    return position > 0 ? earlier : later;
  } else {
    return places<N>() < Scalar<N>(position) ? earlier : later;
  }
}

// Minus a sum of products of packs, number by number.
template <typename N>
struct NegatedSum {
  // Of like parts, and of each part of one pack with the other part of the other.
  Pack<N> straight, crossed;

  KEEL_INLINE void add(Pack<N> x, Pack<N> y) {
    if constexpr (kIsComplex<N> && kInLanes<N>) {
      straight = {less(straight.re, x.re, y.re), less(straight.im, x.im, y.im)};
      crossed = {less(crossed.re, x.im, y.re), less(crossed.im, x.re, y.im)};
    } else {
      straight = less(straight, x, y);
      if constexpr (kIsComplex<N>) crossed = less(crossed, exchanged<1>(x), y);
    }
  }

  KEEL_INLINE void add(const NegatedSum& other) {
    straight = straight + other.straight;
    crossed = crossed + other.crossed;
  }

  // Over all positions, with each x as it is or conjugated.
  template <bool conjugated>
  KEEL_INLINE N total() const {
    if constexpr (kIsComplex<N>) {
      const N like = summed(straight), unlike = summed(crossed);
      return conjugated ? N{like.re + like.im, unlike.im - unlike.re} : N{like.re - like.im, unlike.im + unlike.re};
    } else {
      return summed(straight);
    }
  }

 private:
  KEEL_INLINE static N summed(Pack<N> pack) {
    if constexpr (kInLanes<N>) {
      return pack;
    } else {
      pack = folded<Fold::kSum, 1 + kIsComplex<N>>(pack);
      return number<N>(pack[0], pack[1]);
    }
  }
};

}  // namespace keel::linalg
KEEL_END_FMA
