// Elementary functions on vectors of float or double. exp, log and tanh are within 4 ulp.
#pragma once

#include "simd.h"

namespace needle {
namespace {

template <class V>
using Limits = std::numeric_limits<Lane<V>>;
template <class V>
constexpr bool kSingle = sizeof(Lane<V>) == 4;
template <class V>
constexpr int kMantissa = Limits<V>::digits - 1;
template <class V>
constexpr int kBias = Limits<V>::max_exponent - 1;

// ln 2 in two parts. The first is short enough that its product with any exponent is exact.
constexpr double kLn2High = 0.693359375, kLn2Low = -2.12194440054690582768e-4;

// Adding this rounds to an integer, and leaves that integer in the low bits.
template <class V>
NEEDLE_INLINE V rounder() {
  return splat<V>(Index{3} << (kMantissa<V> - 1));
}

// Both give NaN if either argument is NaN.
template <class V>
NEEDLE_INLINE V maximum(V a, V b) {
  const V larger = a > b ? a : b;
  return a == a ? larger : a;
}
template <class V>
NEEDLE_INLINE V minimum(V a, V b) {
  const V smaller = a < b ? a : b;
  return a == a ? smaller : a;
}

template <class V>
NEEDLE_INLINE V abs(V x) {
  if constexpr (std::is_integral_v<Lane<V>>) return x < 0 ? -x : x;
  return V(Bits<V>(x) & ~Bits<V>(-V{}));
}

template <class V>
NEEDLE_INLINE V sqrt(V x) {
  Lane<V> lanes[kLanes<Lane<V>>];  // as an array, this compiles to one instruction
  store(lanes, x);
  for (auto& lane : lanes) lane = std::sqrt(lane);
  return load<V>(lanes);
}

template <class V>
NEEDLE_INLINE V power_of_two(Bits<V> n) {
  return V((n + kBias<V>) << kMantissa<V>);
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// The sum over i >= 0 of x^i * Coefficient(First + i), up to Coefficient(Last).
template <double (*Coefficient)(int), int First, int Last, class V>
NEEDLE_INLINE V series(V x) {
  constexpr Lane<V> coefficient = Coefficient(First);
  if constexpr (First == Last) {
    return splat<V>(coefficient);
  } else {
    return fma(series<Coefficient, First + 1, Last>(x), x, splat<V>(coefficient));
  }
}
constexpr double exp_term(int i) { return 1 / factorial(i); }
constexpr double atanh_term(int i) { return 2.0 / (2 * i + 1); }

// Splits x as n ln 2 + r, and returns e^r - 1.
template <class V>
NEEDLE_INLINE V reduced_expm1(V x, Bits<V>& n) {
  V shifted = fma(x, splat<V>(1.44269504088896340736), rounder<V>());
  V whole = shifted - rounder<V>();
  n = Bits<V>(shifted) - Bits<V>(rounder<V>());
  V r = fma(whole, splat<V>(-kLn2Low), fma(whole, splat<V>(-kLn2High), x));
  return fma(r * r, series<exp_term, 2, kSingle<V> ? 7 : 13>(r), r);
}

template <class V>
NEEDLE_INLINE V exp(V x) {
  const V limit = splat<V>(kSingle<V> ? 110 : 750);
  x = x > limit ? limit : x;
  x = x < -limit ? -limit : x;
  Bits<V> n;
  V mantissa = reduced_expm1(x, n) + 1;
  // Scaling in two steps reaches the subnormals and infinity.
  return mantissa * power_of_two<V>(n >> 1) * power_of_two<V>(n - (n >> 1));
}

template <class V>
NEEDLE_INLINE V tanh(V x) {
  V twice = 2 * abs(x);
  Bits<V> n;
  V reduced = reduced_expm1(twice > 40 ? splat<V>(40) : twice, n);
  V scale = power_of_two<V>(n);
  V expm1 = fma(scale, reduced, scale - 1);
  return V(Bits<V>(expm1 / (expm1 + 2)) | (Bits<V>(x) & Bits<V>(-V{})));
}

// With x = 2^n (1 + f) and s = f / (2 + f), log x = n ln 2 + 2 atanh s.
template <class V>
NEEDLE_INLINE V log(V x) {
  auto subnormal = x < Limits<V>::min();
  auto bits = Bits<V>(subnormal ? x * Lane<V>(0x1p60) : x);
  auto n = (bits - Bits<V>(splat<V>(0.70710678118654752440))) >> kMantissa<V>;
  V f = V(bits - (n << kMantissa<V>)) - 1;
  V whole = V(n - (subnormal & 60) + Bits<V>(rounder<V>())) - rounder<V>();
  V s = f / (f + 2), square = s * s;
  V rest = square * series<atanh_term, 1, kSingle<V> ? 4 : 10>(square);
  V small = fma(whole, splat<V>(kLn2Low), s * (rest - f)) + f;
  V result = fma(whole, splat<V>(kLn2High), small);
  const V infinity = splat<V>(Limits<V>::infinity());
  result = x < infinity ? result : x;
  result = x == 0 ? -infinity : result;
  return x < 0 ? splat<V>(Limits<V>::quiet_NaN()) : result;
}

template <class V>
NEEDLE_INLINE V sigmoid(V x) {
  V small = exp(-abs(x));
  return (x < 0 ? small : splat<V>(1)) / (small + 1);
}

// log(1 + e^x). The quotient restores what rounding 1 + e lost.
template <class V>
NEEDLE_INLINE V softplus(V x) {
  V small = exp(-abs(x)), sum = small + 1;
  return maximum(x, V{}) + (sum == 1 ? small : log(sum) * (small / (sum - 1)));
}

template <class T>
T power(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (; exponent != 0; exponent /= 2, base *= base)
      if (exponent % 2) result *= base;
    return result;
  } else {
    return std::pow(base, exponent);
  }
}

}  // namespace
}  // namespace needle
