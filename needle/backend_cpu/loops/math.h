// Elementary functions on vectors of float or double, each within 4 ulp.
#pragma once

#include <cmath>
#include <numbers>

#if defined(__APPLE__)  // whose header declares it only under _REENTRANT
extern "C" double lgamma_r(double, int*);
#elif defined(_WIN32)  // which lacks it, and whose lgamma overflows just below 0
inline double lgamma_r(double x, int*) {
  return std::abs(x) < 0x1p-60 ? -std::log(std::abs(x)) : std::lgamma(x);
}
#endif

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
  const V larger = at_least(a, b);
  return a == a ? larger : a;
}
template <class V>
NEEDLE_INLINE V minimum(V a, V b) {
  const V smaller = at_most(a, b);
  return a == a ? smaller : a;
}

template <class V>
NEEDLE_INLINE V abs(V x) {
  if constexpr (std::is_integral_v<Lane<V>>) return x < 0 ? -x : x;
  return V(Bits<V>(x) & ~Bits<V>(-V{}));
}

template <class V>
NEEDLE_INLINE V with_sign_of(V x, V magnitude) {
  return V(Bits<V>(magnitude) | (Bits<V>(x) & Bits<V>(-V{})));
}

// To the nearest integer, and a half to the even one. From `whole` up, all floats are integers.
template <class V>
NEEDLE_INLINE V round(V x) {
  const V whole = splat<V>(Index{1} << kMantissa<V>);
  return abs(x) < whole ? with_sign_of(x, abs(x) + whole - whole) : x;
}

template <class V>
NEEDLE_INLINE V floor(V x) {
  const V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
NEEDLE_INLINE V sqrt(V x) {
  Lane<V> lanes[kLanes<Lane<V>>];  // as an array, this compiles to one instruction
  store(lanes, x);
  for (auto& lane : lanes) lane = std::sqrt(lane);
  return load<V>(lanes);
}

// x 2^n, for a whole n. Two steps reach the subnormals and infinity.
template <int Steps, class V>
NEEDLE_INLINE V ldexp(V x, V n) {
#if defined(__AVX512F__)
  if constexpr (kSingle<V>) return _mm512_maskz_scalef_ps(-1, x, n);
  if constexpr (!kSingle<V>) return _mm512_maskz_scalef_pd(-1, x, n);
#else
  auto power = [](Bits<V> exponent) { return V((exponent + kBias<V>) << kMantissa<V>); };
  const Bits<V> bits = Bits<V>(n + rounder<V>()) - Bits<V>(rounder<V>());
  return Steps == 1 ? x * power(bits) : x * power(bits >> 1) * power(bits - (bits >> 1));
#endif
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
constexpr double alternating(int i) { return i % 2 ? -1 : 1; }
constexpr double sin_term(int i) { return alternating(i) / factorial(2 * i + 1); }
constexpr double cos_term(int i) { return alternating(i) / factorial(2 * i); }
constexpr double sinh_term(int i) { return 1 / factorial(2 * i + 1); }
constexpr double atan_term(int i) { return alternating(i) / (2 * i + 1); }
constexpr double asin_term(int i) {
  return i == 0 ? 1 : asin_term(i - 1) * (2 * i - 1) * (2 * i - 1) / (2 * i * (2 * i + 1));
}
constexpr double stirling_term(int i) {
  constexpr double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730};
  return bernoulli[i] / ((2 * i + 2) * (2 * i + 1));
}

// x (1 + Coefficient(1) x^2 + Coefficient(2) x^4 + ...)
template <double (*Coefficient)(int), int Last, class V>
NEEDLE_INLINE V odd_series(V x) {
  return fma(x * (x * x), series<Coefficient, 1, Last>(x * x), x);
}

// Least-squares fits of log(erfc x) / x, from 0 to where erf x rounds to 1: 4, or 6 for doubles.
template <bool Single>
constexpr double erfc_term(int i) {
  constexpr double for_float[] = {-1.128379207713556,      -0.6366164475488127,
                                  -0.10281493238904954,    0.019323596821109554,
                                  -0.00020869025987602934, -0.0012495071305053207,
                                  0.00038022452128917765,  -4.0610448804562354e-05};
  constexpr double for_double[] = {
      -1.1283791670955126,     -0.6366197723676179,     -0.10277260329970155,
      0.01912844695514405,     0.00020919532184554112,  -0.0016962111702599069,
      0.0005901497705640095,   -2.5964758940106507e-05, -6.426756606480758e-05,
      2.9284067465407463e-05,  -2.742847053853765e-06,  -3.6198627271612796e-06,
      2.4747253485896152e-06,  -8.824937270449286e-07,  1.8861893657271003e-07,
      -1.4133751518922211e-08, -5.998254581209665e-09,  2.727572835648217e-09,
      -6.045736581958069e-10,  8.546487142635824e-11,   -7.821319508283171e-12,
      4.259706297724857e-13,   -1.0542461805571513e-14};
  return Single ? for_float[i] : for_double[i];
}

// Splits x as n ln 2 + r, and returns e^r - 1.
template <class V, int Terms = kSingle<V> ? 7 : 13>
NEEDLE_INLINE V reduced_expm1(V x, V& n) {
  n = fma(x, splat<V>(std::numbers::log2e), rounder<V>()) - rounder<V>();
  V r = fma(n, splat<V>(-kLn2Low), fma(n, splat<V>(-kLn2High), x));
  return fma(r * r, series<exp_term, 2, Terms>(r), r);
}

// e^x - 1, for an x whose e^x is neither huge nor tiny.
template <class V>
NEEDLE_INLINE V moderate_expm1(V x) {
  V n;
  const V reduced = reduced_expm1(x, n), scale = ldexp<1>(splat<V>(1), n);
  return fma(scale, reduced, scale - 1);
}

template <class V, int Terms = kSingle<V> ? 7 : 13>
NEEDLE_INLINE V exp(V x) {
  const V limit = splat<V>(kSingle<V> ? 110 : 750);
  V n;
  const V mantissa = reduced_expm1<V, Terms>(at_least(-limit, at_most(limit, x)), n) + 1;
  return ldexp<2>(mantissa, n);
}

template <class V>
NEEDLE_INLINE V expm1(V x) {
  return abs(x) < 40 ? with_sign_of(x, moderate_expm1(x)) : exp(x) - 1;
}

template <class V>
NEEDLE_INLINE V tanh(V x) {
  const V rise = moderate_expm1(at_most(splat<V>(40), 2 * abs(x)));
  return with_sign_of(x, rise / (rise + 2));
}

// e^|x| / 2, which is still finite where e^|x| has just overflowed.
template <class V>
NEEDLE_INLINE V half_exp(V x) {
  V n;
  const V mantissa = reduced_expm1(at_most(splat<V>(kSingle<V> ? 110 : 750), abs(x)), n) + 1;
  return ldexp<2>(mantissa, n - 1);
}

template <class V>
NEEDLE_INLINE V cosh(V x) {
  const V half = half_exp(x);
  return half + Lane<V>(0.25) / half;
}

template <class V>
NEEDLE_INLINE V sinh(V x) {
  const V half = half_exp(x), near_zero = odd_series<sinh_term, (kSingle<V> ? 4 : 8)>(x);
  return abs(x) < 1 ? near_zero : with_sign_of(x, half - Lane<V>(0.25) / half);
}

template <class V>
NEEDLE_INLINE V erf(V x) {
  const V size = at_most(splat<V>(kSingle<V> ? 4 : 6), abs(x));
  const V log_erfc = size * series<erfc_term<kSingle<V>>, 0, kSingle<V> ? 7 : 22>(size);
  return with_sign_of(x, abs(moderate_expm1(log_erfc)));
}

template <class V>
NEEDLE_INLINE V normal_cdf(V x) {
  return fma(erf(x * Lane<V>(1 / std::numbers::sqrt2)), splat<V>(0.5), splat<V>(0.5));
}

enum class Base { e, two, ten };

// With x = 2^n (1 + f) and s = f / (2 + f), log x = n ln 2 + 2 atanh s.
template <class V, Base B = Base::e, int Terms = kSingle<V> ? 4 : 10>
NEEDLE_INLINE V log(V x) {
  auto subnormal = x < Limits<V>::min();
  auto bits = Bits<V>(subnormal ? x * Lane<V>(0x1p60) : x);
  auto n = (bits - Bits<V>(splat<V>(0.70710678118654752440))) >> kMantissa<V>;
  V f = V(bits - (n << kMantissa<V>)) - 1;
  V whole = V(n - (subnormal & 60) + Bits<V>(rounder<V>())) - rounder<V>();
  V s = f / (f + 2), square = s * s;
  V rest = square * series<atanh_term, 1, Terms>(square);
  V tail = s * (rest - f), result;
  if constexpr (B == Base::e) {
    result = fma(whole, splat<V>(kLn2High), fma(whole, splat<V>(kLn2Low), tail) + f);
  } else if constexpr (B == Base::two) {
    result = fma(tail + f, splat<V>(std::numbers::log2e), whole);
  } else {
    constexpr double kHigh = 0.30078125, kLow = 2.48745663981195213739e-4;  // of log10(2)
    const V small = fma(tail + f, splat<V>(std::numbers::log10e), whole * Lane<V>(kLow));
    result = fma(whole, splat<V>(kHigh), small);
  }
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

// The quotient restores what rounding 1 + x lost.
template <class V>
NEEDLE_INLINE V log1p(V x) {
  const V sum = x + 1;
  return ((sum == 1) | (x == Limits<V>::infinity())) ? x : log(sum) * (x / (sum - 1));
}

template <class V>
NEEDLE_INLINE V softplus(V x) {
  return at_least(V{}, x) + log1p(exp(-abs(x)));
}

template <class V>
NEEDLE_INLINE V logaddexp(V a, V b) {
  return maximum(a, b) + log1p(exp(a == b ? V{} : -abs(a - b)));  // inf - inf would be NaN
}

// log(1 + excess), or log 2x where x is so large that the squares in `excess` may have overflowed.
template <class V>
NEEDLE_INLINE V inverse_hyperbolic(V x, V excess) {
  const auto is_huge = x > Lane<V>(1e17);
  return log1p(is_huge ? x : excess) + (is_huge ? splat<V>(std::numbers::ln2) : V{});
}

template <class V>
NEEDLE_INLINE V asinh(V x) {
  const V excess = abs(x) + x * x / (sqrt(x * x + 1) + 1);
  return with_sign_of(x, inverse_hyperbolic(abs(x), excess));
}

template <class V>
NEEDLE_INLINE V acosh(V x) {
  const V result = inverse_hyperbolic(x, x - 1 + sqrt((x - 1) * (x + 1)));
  return x < 1 ? splat<V>(Limits<V>::quiet_NaN()) : result;
}

template <class V>
NEEDLE_INLINE V atanh(V x) {
  return with_sign_of(x, log1p(2 * abs(x) / (1 - abs(x))) / 2);
}

// Beyond 1/2, the series would converge slowly, so acos |x| = 2 asin sqrt((1 - |x|) / 2).
template <bool Cosine, class V>
NEEDLE_INLINE V inverse_sinusoid(V x) {
  constexpr Lane<V> pi = std::numbers::pi;
  const auto is_far = abs(x) > Lane<V>(0.5);
  const V reduced = is_far ? sqrt((1 - abs(x)) / 2) : abs(x);
  const V angle = odd_series<asin_term, (kSingle<V> ? 9 : 23)>(reduced);
  if constexpr (!Cosine) return with_sign_of(x, is_far ? pi / 2 - 2 * angle : angle);
  return is_far ? (x < 0 ? pi - 2 * angle : 2 * angle) : pi / 2 - with_sign_of(x, angle);
}

// The angle of (x, y), reflected from the first octant. There, beyond a slope of 1/2, it is
// measured from the diagonal.
template <class V>
NEEDLE_INLINE V atan2(V y, V x) {
  constexpr Lane<V> pi = std::numbers::pi;
  const auto is_steep = abs(y) > abs(x);
  const V rise = is_steep ? abs(x) : abs(y), run = is_steep ? abs(y) : abs(x);
  const V slope = rise == run ? (run == 0 ? V{} : splat<V>(1)) : rise / run;
  const auto is_far = slope > Lane<V>(0.5);
  V angle =
      odd_series<atan_term, (kSingle<V> ? 10 : 24)>(is_far ? (slope - 1) / (slope + 1) : slope);
  angle = is_far ? pi / 4 + angle : angle;
  angle = is_steep ? pi / 2 - angle : angle;
  return with_sign_of(y, Bits<V>(x) < 0 ? pi - angle : angle);
}

// f(x...), computed in doubles, for the functions that would lose too many of a float's bits.
template <class F, class V, class... Vs>
NEEDLE_INLINE V in_doubles(F f, V x, Vs... more) {
  return narrowed(f(widened<0>(x), widened<0>(more)...), f(widened<1>(x), widened<1>(more)...));
}

enum class Trig { sin, cos, tan };

// With series of this many terms. pi / 2 comes in parts whose products with n are exact up to the
// limit, and beyond it the C library takes over.
template <Trig F, int Terms, class V>
NEEDLE_INLINE V trig_of_doubles(V x) {
  constexpr double kLimit = 1e6, kHalfPi[] = {0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69,
                                              0x1.b839a252049c1p-104};
  const V shifted = fma(x, splat<V>(2 * std::numbers::inv_pi), rounder<V>());
  const V n = shifted - rounder<V>();
  V r = x;
  for (double part : kHalfPi) r = fma(n, splat<V>(-part), r);
  const V square = r * r, sine = r * series<sin_term, 0, Terms>(square);
  const V cosine = series<cos_term, 0, Terms>(square);
  const auto quadrant = Bits<V>(shifted) + Index{F == Trig::cos};
  V result = (quadrant & 1) != 0 ? cosine : sine;
  if constexpr (F == Trig::tan) {
    result /= (quadrant & 1) != 0 ? -sine : cosine;
  } else {
    result = (quadrant & 2) != 0 ? -result : result;
  }
  if (any(abs(x) > kLimit))
    for (Index i = 0; i < kLanes<double>; ++i)
      if (std::abs(x[i]) > kLimit)
        result[i] = F == Trig::sin   ? std::sin(x[i])
                    : F == Trig::cos ? std::cos(x[i])
                                     : std::tan(x[i]);
  return result;
}

template <Trig F, class V>
NEEDLE_INLINE V trig(V x) {
  if constexpr (kSingle<V>) {
    return in_doubles([](auto wide) { return trig_of_doubles<F, 4>(wide); }, x);
  } else {
    return trig_of_doubles<F, 8>(x);
  }
}

// Stirling's series at y + 6, brought back by gamma(y + 1) = y gamma(y). For a negative x, y is
// 1 - x, and gamma(x) gamma(y) = pi / sin(pi x). The absolute error is about 1e-12.
template <class V>
NEEDLE_INLINE V rough_lgamma(V x) {
  constexpr double pi = std::numbers::pi, kLogRootTwoPi = 0.918938533204672741780;
  const V y = x < 0 ? 1 - x : x, z = y + 6, inverse = 1 / z;
  const V rest = fma(inverse, series<stirling_term, 0, 5>(inverse * inverse), kLogRootTwoPi - z);
  const V stirling = fma(z - 0.5, log<V, Base::e, 7>(z), rest);
  const V steps = y * (y + 1) * (y + 2) * ((y + 3) * (y + 4) * (y + 5));
  const V sine = abs(odd_series<sin_term, 8>(pi * (x - round(x))));
  const V result = stirling - log<V, Base::e, 7>(x < 0 ? pi * steps / sine : abs(steps));
  return x < 0 ? -result : result;
}

// The C library takes doubles, infinities, and results so near 0 that that error would show.
template <class V>
NEEDLE_INLINE V lgamma(V x) {
  V result{};
  if constexpr (kSingle<V>) result = in_doubles([](auto wide) { return rough_lgamma(wide); }, x);
  const auto is_accurate = abs(result) > Lane<V>(1e-3);
  if (int sign; any(~is_accurate))
    for (Index i = 0; i < kLanes<Lane<V>>; ++i)
      if (!is_accurate[i]) result[i] = lgamma_r(x[i], &sign);  // std::lgamma writes to a global
  return result;
}

template <class V, class F>
NEEDLE_INLINE V each_lane(V a, V b, F f) {
  for (Index i = 0; i < kLanes<Lane<V>>; ++i) a[i] = f(a[i], b[i]);
  return a;
}

inline Index whole_power(Index base, Index exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Index result = 1;
  for (; exponent != 0; exponent /= 2, base *= base)
    if (exponent % 2) result *= base;
  return result;
}

// Doubles go a lane at a time: e^(b log a) needs a logarithm with more bits than the result has.
template <class V>
NEEDLE_INLINE V power(V a, V b) {
  if constexpr (std::is_integral_v<Lane<V>>) {
    return each_lane(a, b, whole_power);
  } else if constexpr (!kSingle<V>) {
    return each_lane(a, b, [](double base, double exponent) { return std::pow(base, exponent); });
  } else {
    auto magnitude = []<class W>(W x, W y) { return exp<W, 8>(y * log<W, Base::e, 6>(x)); };
    V size = in_doubles(magnitude, abs(a), b);
    size = ((b == 0) | (abs(a) == 1)) ? splat<V>(1) : size;
    const V signed_size = round(b / 2) * 2 != b ? with_sign_of(a, size) : size;
    const auto has_no_root = (a < 0) & (a > -Limits<V>::infinity());
    return round(b) == b ? signed_size : has_no_root ? splat<V>(Limits<V>::quiet_NaN()) : size;
  }
}

// Python's a % b, which has the sign of b, and its a // b. An integer divided by zero gives zero.
template <class T>
T remainder(T a, T b) {
  T rest;
  if constexpr (std::is_integral_v<T>) {
    rest = b == 0 || b == -1 ? 0 : a % b;
  } else {
    rest = std::fmod(a, b);
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T floor_divide(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
  } else {
    if (b == 0) return a / b;
    const T rest = std::fmod(a, b);
    const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    const T whole = std::floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;  // a half rounds down, as in numpy
  }
}

// For floats, fmod is exact in doubles unless the quotient is huge, or b is zero or infinite.
template <bool kQuotient, class V>
NEEDLE_INLINE V divmod(V a, V b) {
  using T = Lane<V>;
  if constexpr (std::is_same_v<T, float>)
    if (!any(~((abs(a) < abs(b) * 0x1p20f) & (abs(b) <= Limits<V>::max())))) {
      auto fmod = [](auto x, auto y) { return x - floor(x / y) * y; };
      const V rest = with_sign_of(a, in_doubles(fmod, abs(a), abs(b)));
      const auto borrows = (rest != 0) & ((rest < 0) != (b < 0));
      const V whole = round((a - rest) / b);
      return kQuotient ? (borrows ? whole - 1 : whole) : (borrows ? rest + b : rest);
    }
  return each_lane(a, b, kQuotient ? floor_divide<T> : remainder<T>);
}

}  // namespace
}  // namespace needle
