// Vector code in a library that is built for the oldest CPU of its architecture.
#pragma once

#include <cstring>

// Vectors are passed only between functions that are inlined, so their calling convention is of no concern.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace keel {

// The compiler splits such a vector where registers are narrower.
inline constexpr int kVectorBytes = 32;
template <typename T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <typename T>
using Vector = typename VectorOf<T>::type;
template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T>
Vector<T> load_vector(const T* address) {
  Vector<T> vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <typename T>
void store_vector(T* address, const Vector<T>& vector) {
  std::memcpy(address, &vector, sizeof vector);
}

#if defined(__x86_64__)
inline bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
}

template <typename Body>
[[gnu::target("avx2,fma,bmi2"), gnu::flatten]] auto with_avx2(const Body& body) {
  return body();
}
#endif

// Calls `body`, compiled together with all that it calls for the widest vectors that this CPU has.
template <typename Body>
auto with_wide_vectors(const Body& body) {
#if defined(__x86_64__)
  if (has_avx2()) return with_avx2(body);
#endif
  return body();
}

}  // namespace keel
