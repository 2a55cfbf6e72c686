// Vector types, and the few operations on them that need intrinsics.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../loops.h"

#define NEEDLE_INLINE inline __attribute__((always_inline))

namespace needle {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

constexpr bool kSlowMasks = kVectorBytes < 64;  // whether to avoid them where all lanes are wanted

template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr Index kSize = sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;
template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
using Bits = decltype(V{} < V{});  // signed integers as wide as V's lanes

template <class V>
NEEDLE_INLINE V splat(Lane<V> x) {
  return x - V{};  // x + 0 would lose the sign of -0
}

template <class V>
NEEDLE_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
NEEDLE_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class V>
NEEDLE_INLINE Bits<V> lanes_below(Index n) {
  Bits<V> lane{};
  for (Index i = 0; i < kLanes<Lane<V>>; ++i) lane[i] = i;
  return lane < Lane<Bits<V>>(n);
}

// The first n lanes, then zeros. Memory past them is not touched.
template <class V>
NEEDLE_INLINE V load_first(const void* from, Index n) {
  if (kSlowMasks && n == kLanes<Lane<V>>) return load<V>(from);
  if constexpr (V bytes{}; sizeof(Lane<V>) == 1) return std::memcpy(&bytes, from, n), bytes;
#if defined(__AVX512F__)
  return V(_mm512_maskz_loadu_epi32((1u << n * sizeof(Lane<V>) / 4) - 1, from));
#elif defined(__AVX2__)
  return V(_mm256_maskload_epi32(static_cast<const int*>(from), __m256i(lanes_below<V>(n))));
#else
  V v{};
  for (Index i = 0; i < kLanes<Lane<V>>; ++i)
    if (i < n) v[i] = static_cast<const Lane<V>*>(from)[i];
  return v;
#endif
}

template <class V>
NEEDLE_INLINE void store_first(void* to, V v, Index n) {
  if (kSlowMasks && n == kLanes<Lane<V>>) return store(to, v);
  if constexpr (sizeof(Lane<V>) == 1) return void(std::memcpy(to, &v, n));
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << n * sizeof(Lane<V>) / 4) - 1, __m512i(v));
#elif defined(__AVX2__)
  // AMD runs a masked store as microcode, which takes longer than three plain ones.
  const Index bytes = n * kSize<Lane<V>>;
  char* at = static_cast<char*>(to);
  __m128 rest = _mm256_castps256_ps128(__m256(v));
  if (bytes & 16) store(at, rest), rest = _mm256_extractf128_ps(__m256(v), 1), at += 16;
  if (bytes & 8) store(at, __m128d(rest)[0]), rest = _mm_movehl_ps(rest, rest), at += 8;
  if (bytes & 4) store(at, rest[0]);
#else
  for (Index i = 0; i < kLanes<Lane<V>>; ++i)
    if (i < n) static_cast<Lane<V>*>(to)[i] = v[i];
#endif
}

// n values that are `stride` apart, then `fill`.
template <class V>
NEEDLE_INLINE V load_strided(const char* from, Index stride, Index n, Lane<V> fill = 0) {
  V v = splat<V>(fill);
  if (stride == kSize<Lane<V>>) return lanes_below<V>(n) ? load_first<V>(from, n) : v;
  for (Index i = 0; i < n; ++i) v[i] = load<Lane<V>>(from + i * stride);
  return v;
}

// a * b + c. The build never contracts on its own, so a result cannot depend on inlining.
template <class V>
NEEDLE_INLINE V fma(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<Lane<V>, float>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<Lane<V>, double>) return vfmaq_f64(c, a, b);
#endif
  return a * b + c;
}

// Both give x if either argument is NaN. For the plain forms, GCC compares and then blends.
template <class V>
NEEDLE_INLINE V at_most(V limit, V x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm512_maskz_min_ps(-1, limit, x);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm512_maskz_min_pd(-1, limit, x);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm256_min_ps(limit, x);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm256_min_pd(limit, x);
#endif
  return limit < x ? limit : x;
}

template <class V>
NEEDLE_INLINE V at_least(V limit, V x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm512_maskz_max_ps(-1, limit, x);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm512_maskz_max_pd(-1, limit, x);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Lane<V>, float>) return _mm256_max_ps(limit, x);
  if constexpr (std::is_same_v<Lane<V>, double>) return _mm256_max_pd(limit, x);
#endif
  return limit > x ? limit : x;
}

// sum += a * b, in sum's own register. Left to choose, GCC spills some of AVX2's sixteen.
struct AccumulateProducts {
  template <class V>
  NEEDLE_INLINE void operator()(V& sum, V a, V b) const {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (std::is_same_v<Lane<V>, float>) {
      asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    } else {
      asm volatile("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    }
#else
    sum = fma(a, b, sum);
#endif
  }
};

// The low (Half = 0) or high (Half = 1) half of x, as doubles, and the way back. GCC would take the
// general form through memory, in pieces that stall the loads.
template <int Half>
NEEDLE_INLINE Vec<double> widened(Vec<float> x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, Half));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, Half));
#else
  return Vec<double>{x[2 * Half], x[2 * Half + 1]};
#endif
}

NEEDLE_INLINE Vec<float> narrowed(Vec<double> low, Vec<double> high) {
#if defined(__AVX512F__)
  const __m512 first = _mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(0xff, low));
  return _mm512_insertf32x8(first, _mm512_maskz_cvtpd_ps(0xff, high), 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
#else
  return Vec<float>{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
#endif
}

// Picks the lanes `From`, which count through a and then through b.
template <std::size_t... From, class V>
NEEDLE_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From...);
#else
  return __builtin_shuffle(a, b, Bits<V>{From...});
#endif
}

// Interleaves the low (Half = 0) or high (Half = 1) halves of a and b.
template <int Half, class V, std::size_t... I>
NEEDLE_INLINE V zip(V a, V b, std::index_sequence<I...>) {
  constexpr int n = sizeof...(I);
  return shuffle<(Half * n / 2 + I / 2 + I % 2 * n)...>(a, b);
}

template <int Half, class V>
NEEDLE_INLINE V zip(V a, V b) {
  return zip<Half>(a, b, std::make_index_sequence<kLanes<Lane<V>>>{});
}

// Each lane changes places with the one that is `Distance` away.
template <int Distance, class V, std::size_t... I>
NEEDLE_INLINE V swapped(V v, std::index_sequence<I...>) {
  return shuffle<(I ^ Distance)...>(v, v);
}

// Combines all of v's lanes with f.
template <class V, int Distance = kLanes<Lane<V>> / 2, class F>
NEEDLE_INLINE Lane<V> across_lanes(V v, F f) {
  v = f(v, swapped<Distance>(v, std::make_index_sequence<kLanes<Lane<V>>>{}));
  if constexpr (Distance > 1) return across_lanes<V, Distance / 2>(v, f);
  return v[0];
}

template <class V>
NEEDLE_INLINE bool any(V mask) {
  return across_lanes(mask, [](V a, V b) { return a | b; });
}

template <class V>
NEEDLE_INLINE Lane<V> sum_lanes(V v) {
  return across_lanes(v, [](V a, V b) { return a + b; });
}

// Lane i of the result is sum_lanes(v[i]). Each round halves the vectors, by folding two into one.
template <int Distance, class V, std::size_t... I>
NEEDLE_INLINE V sum_lanes_of_each(V* v, std::index_sequence<I...> lanes) {
  constexpr std::size_t n = sizeof...(I);
#pragma GCC unroll 8
  for (int i = 0; i < Distance; ++i) {
    const V a = v[i], b = v[i + Distance];
    v[i] = shuffle<(I & Distance ? n + I : I)...>(a, b) +
           shuffle<((I & Distance ? n + I : I) ^ Distance)...>(a, b);
  }
  if constexpr (Distance > 1) return sum_lanes_of_each<Distance / 2>(v, lanes);
  return v[0];
}

}  // namespace
}  // namespace needle
