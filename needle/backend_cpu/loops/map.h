// The elementwise ops, the one loop that runs them, and conversion between dtypes.
#pragma once

#include "math.h"

namespace needle {
namespace {

template <class T, class F, std::size_t... I>
void map_loop(Index rows, Index cols, const Block* operands) {
  using V = Vec<T>;
  // A single value is read from a vector of copies that never advances: the loop has no branch.
  const V copies[] = {splat<V>(load<T>(operands[I + 1].data))...};
  const Index advance[] = {operands[I + 1].col ? -1 : 0 ...}, row[] = {operands[I + 1].row...};
  const char* from[] = {advance[I] ? operands[I + 1].data
                                   : reinterpret_cast<const char*>(&copies[I])...};
  const Block out = operands[0];
  const Index tail = cols % kLanes<T>, whole = (cols - tail) * kSize<T>;
  for (Index r = 0; r < rows; ++r) {
    char* to = out.data + r * out.row;
    for (Index at = 0; at < whole; at += kVectorBytes)
      store(to + at, F{}(load<V>(from[I] + r * row[I] + (at & advance[I]))...));
    if (tail) {
      V last = F{}(load_first<V>(from[I] + r * row[I] + (whole & advance[I]), tail)...);
      store_first(to + whole, last, tail);
    }
  }
}

enum Domain { floats, numbers };

template <int Inputs, Domain Over, class F>
constexpr MapOp op(const char* name, F) {
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    MapOp result{name, Inputs, {map_loop<float, F, I...>, map_loop<double, F, I...>}};
    if constexpr (Over == numbers) result.loops[i64] = map_loop<Index, F, I...>;
    return result;
  }(std::make_index_sequence<Inputs>{});
}

template <class V>
NEEDLE_INLINE V one_if(Bits<V> condition) {
  return condition ? splat<V>(1) : V{};
}

// A moment that decays for ever would stick among the subnormals, which some CPUs find slow.
template <class V>
NEEDLE_INLINE V flushed(V x) {
  return abs(x) < Limits<V>::min() ? V{} : x;
}

// backend/reference.py says what each of these means.
constexpr MapOp kMapOps[] = {
    op<1, numbers>("copy", [](auto x) { return x; }),
    op<1, numbers>("negate", [](auto x) { return -x; }),
    op<1, numbers>("abs", [](auto x) { return abs(x); }),
    op<1, numbers>("sign", []<class V>(V x) { return one_if<V>(x > 0) - one_if<V>(x < 0); }),
    op<1, numbers>("relu", []<class V>(V x) { return x <= 0 ? V{} : x; }),
    op<1, floats>("exp", [](auto x) { return exp(x); }),
    op<1, floats>("log", [](auto x) { return log(x); }),
    op<1, floats>("sqrt", [](auto x) { return sqrt(x); }),
    op<1, floats>("tanh", [](auto x) { return tanh(x); }),
    op<1, floats>("sigmoid", [](auto x) { return sigmoid(x); }),
    op<1, floats>("softplus", [](auto x) { return softplus(x); }),
    op<1, floats>("sin", [](auto x) { return sinusoid<0>(x); }),
    op<1, floats>("cos", [](auto x) { return sinusoid<1>(x); }),
    op<1, floats>("erf", [](auto x) { return erf(x); }),
    op<1, floats>("log1p", [](auto x) { return log1p(x); }),
    op<1, floats>("expm1", [](auto x) { return expm1(x); }),
    op<1, floats>("floor", [](auto x) { return floor(x); }),
    op<1, floats>("round", [](auto x) { return round(x); }),
    op<2, numbers>("add", [](auto a, auto b) { return a + b; }),
    op<2, numbers>("subtract", [](auto a, auto b) { return a - b; }),
    op<2, numbers>("multiply", [](auto a, auto b) { return a * b; }),
    op<2, floats>("divide", [](auto a, auto b) { return a / b; }),
    op<2, numbers>("power", [](auto a, auto b) { return power(a, b); }),
    op<2, numbers>("remainder",
                   []<class V>(V a, V b) { return each_lane(a, b, remainder<Lane<V>>); }),
    op<2, numbers>("floor_divide",
                   []<class V>(V a, V b) { return each_lane(a, b, floor_divide<Lane<V>>); }),
    op<2, numbers>("maximum", [](auto a, auto b) { return maximum(a, b); }),
    op<2, numbers>("minimum", [](auto a, auto b) { return minimum(a, b); }),
    op<2, numbers>("less", []<class V>(V a, V b) { return one_if<V>(a < b); }),
    op<2, numbers>("less_equal", []<class V>(V a, V b) { return one_if<V>(a <= b); }),
    op<2, numbers>("equal", []<class V>(V a, V b) { return one_if<V>(a == b); }),
    op<2, numbers>("not_equal", []<class V>(V a, V b) { return one_if<V>(a != b); }),
    op<2, numbers>("gate", []<class V>(V x, V by) { return by <= 0 ? V{} : x; }),
    op<3, numbers>("match", []<class V>(V x, V a, V b) { return a == b ? x : V{}; }),
    op<3, numbers>("where", [](auto condition, auto a, auto b) { return condition != 0 ? a : b; }),
    op<3, floats>("descend", [](auto x, auto slope, auto rate) { return fma(-rate, slope, x); }),
    op<4, floats>("decay", [](auto moment, auto x, auto keep,
                              auto take) { return flushed(fma(keep, moment, take * x)); }),
    op<4, floats>("decay_square",
                  [](auto moment, auto x, auto keep, auto take) {
                    return flushed(fma(keep, moment, take * x * x));
                  }),
    op<4, floats>("unbias",
                  [](auto x, auto t, auto beta1, auto beta2) {
                    return x * sqrt(1 - power(beta2, t)) / (1 - power(beta1, t));
                  }),
    op<5, floats>("adam", [](auto x, auto mean, auto square, auto rate,
                             auto eps) { return fma(-rate, mean / (sqrt(square) + eps), x); }),
    {},
};

// numpy's bool. C++ leaves a bool undefined if its byte is neither 0 nor 1.
enum class Flag : std::uint8_t {};

template <class To, class From>
NEEDLE_INLINE To cast(From x) {
  if constexpr (std::is_same_v<From, Flag>) {
    return To(std::int32_t(x != Flag{}));
  } else if constexpr (std::is_same_v<To, Flag>) {
    return Flag(x != 0);
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return To(std::abs(x) < From(0x1p63) ? Index(x) : std::numeric_limits<Index>::min());
  } else {
    return To(x);
  }
}

template <class To, class From>
void convert(Index rows, Index cols, Block to, Block from) {
  for (Index r = 0; r < rows; ++r, to.data += to.row, from.data += from.row) {
    auto* out = reinterpret_cast<To*>(to.data);
    auto* in = reinterpret_cast<const From*>(from.data);
    if (to.col == kSize<To> && from.col == kSize<From>) {
      for (Index c = 0; c < cols; ++c) out[c] = cast<To>(in[c]);
    } else if (to.col == kSize<To> && from.col == 0 && cols > 0) {
      const To value = cast<To>(*in);
      for (Index c = 0; c < cols; ++c) out[c] = value;
    } else {
      for (Index c = 0; c < cols; ++c)
        store(to.data + c * to.col, cast<To>(load<From>(from.data + c * from.col)));
    }
  }
}

}  // namespace
}  // namespace needle
