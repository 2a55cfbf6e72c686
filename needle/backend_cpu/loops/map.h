// The elementwise ops, the one loop that runs them, and conversion between dtypes.
#pragma once

#include "math.h"

namespace needle {
namespace {

// An input is read at (position & mask), so that the inner loop has no branch. With a mask of 0 it
// repeats one vector of copies, and with a row's length less 1 it repeats that row: then short
// rows, such as an image's channels, run together as one long one.
template <class T, class F, int Vectors, std::size_t... I>
void map_loop(Index rows, Index cols, const Block* operands) {
  using V = Vec<T>;
  const Block out = operands[0], in[] = {operands[I + 1]...};
  Index bytes = cols * kSize<T>;
  constexpr Index group = std::min(Vectors * kVectorBytes, 64);  // bytes that share a position
  const bool may_repeat = bytes >= group && (bytes & (bytes - 1)) == 0;
  auto runs_on = [&](Block b) { return b.row == cols * b.col || (b.row == 0 && may_repeat); };
  const bool one_row = out.row == bytes && (... && runs_on(in[I]));
  const Index mask[] = {!in[I].col ? 0 : one_row && !in[I].row ? bytes - 1 : -1 ...};
  if (one_row) bytes *= std::exchange(rows, 1);

  V copies[sizeof...(I)][Vectors];
  const char* from[] = {in[I].col ? in[I].data : reinterpret_cast<const char*>(&copies[I])...};
  const Index down[] = {in[I].col ? in[I].row : 0 ...};
  const bool copies_change = (... || (in[I].row != down[I]));
  const Index whole = bytes - bytes % (Vectors * kVectorBytes);
  for (Index r = 0; r < rows; ++r, ((from[I] += down[I]), ...)) {
    if (r == 0 || copies_change)
      (std::fill_n(copies[I], Vectors, splat<V>(load<T>(in[I].data + r * in[I].row))), ...);
    char* to = out.data + r * out.row;
    Index at = 0;
    for (; at < whole; at += Vectors * kVectorBytes)
#pragma GCC unroll 4
      for (Index v = 0; v < Vectors * kVectorBytes; v += kVectorBytes) {
        const Index start = at + v - v % group;
        store(to + at + v, F{}(load<V>(from[I] + (start & mask[I]) + v % group)...));
      }
    for (; at < bytes; at += kVectorBytes) {
      const Index count = std::min<Index>(kLanes<T>, (bytes - at) / kSize<T>);
      store_first(to + at, F{}(load_first<V>(from[I] + (at & mask[I]), count)...), count);
    }
  }
}

template <class V>
NEEDLE_INLINE V one_if(Bits<V> condition) {
  return condition ? splat<V>(1) : V{};
}

// Any byte but 0 is true.
template <class F>
struct OnBools {
  template <class... V>
  NEEDLE_INLINE auto operator()(V... x) const {
    return F{}(one_if<V>(x != 0)...);
  }
};

enum Domain { floats, numbers, bools };  // each includes those before it
constexpr int kFunctionCost = 6;         // of exp and its like

// An op of a few instructions takes two vectors at a time, since the loop would cost as much as it.
template <int Inputs, Domain Over, int Vectors = Over == floats ? 1 : 2, class F>
constexpr MapOp op(const char* name, F) {
  return [&]<std::size_t... I>(std::index_sequence<I...>) {
    MapOp result{name,
                 Inputs,
                 Over == floats && Vectors == 1 ? kFunctionCost : 1,
                 {map_loop<float, F, Vectors, I...>, map_loop<double, F, 1, I...>}};
    if constexpr (Over >= numbers) result.loops[i64] = map_loop<Index, F, 1, I...>;
    if constexpr (Over == bools)
      result.loops[boolean] = map_loop<std::uint8_t, OnBools<F>, 1, I...>;
    return result;
  }(std::make_index_sequence<Inputs>{});
}

// Two ops in one pass. Each rounds, so the result is that of running them in turn.
template <class First, class Second>
struct Chained {
  NEEDLE_INLINE auto operator()(auto a, auto b, auto c) const { return Second{}(First{}(a, b), c); }
};

struct SubtractFrom {
  NEEDLE_INLINE auto operator()(auto a, auto b) const { return b - a; }
};

template <class First>
constexpr std::array<MapLoop, kArithmeticOps> kChainsFrom = {
    map_loop<float, Chained<First, std::plus<>>, 2, 0, 1, 2>,
    map_loop<float, Chained<First, std::minus<>>, 2, 0, 1, 2>,
    map_loop<float, Chained<First, std::multiplies<>>, 2, 0, 1, 2>,
    map_loop<float, Chained<First, SubtractFrom>, 2, 0, 1, 2>};

// A moment that decays forever would stick among the subnormals, which some CPUs find slow.
template <class V>
NEEDLE_INLINE V flushed(V x) {
  return abs(x) < Limits<V>::min() ? V{} : x;
}

// backend/reference.py says what each of these means.
constexpr MapOp kMapOps[] = {
    op<1, bools>("copy", [](auto x) { return x; }),
    op<1, numbers>("negate", [](auto x) { return -x; }),
    op<1, numbers>("abs", [](auto x) { return abs(x); }),
    op<1, numbers>("sign", []<class V>(V x) { return one_if<V>(x > 0) - one_if<V>(x < 0); }),
    op<1, numbers>("relu", []<class V>(V x) { return x <= 0 ? V{} : x; }),
    op<1, floats>("exp", [](auto x) { return exp(x); }),
    op<1, floats>("log", [](auto x) { return log(x); }),
    op<1, floats>("log2", []<class V>(V x) { return log<V, Base::two>(x); }),
    op<1, floats>("log10", []<class V>(V x) { return log<V, Base::ten>(x); }),
    op<1, floats>("sqrt", [](auto x) { return sqrt(x); }),
    op<1, floats>("tanh", [](auto x) { return tanh(x); }),
    op<1, floats>("sigmoid", [](auto x) { return sigmoid(x); }),
    op<1, floats>("softplus", [](auto x) { return softplus(x); }),
    op<1, floats>("sin", [](auto x) { return trig<Trig::sin>(x); }),
    op<1, floats>("cos", [](auto x) { return trig<Trig::cos>(x); }),
    op<1, floats>("tan", [](auto x) { return trig<Trig::tan>(x); }),
    op<1, floats>("asin", [](auto x) { return inverse_sinusoid<false>(x); }),
    op<1, floats>("acos", [](auto x) { return inverse_sinusoid<true>(x); }),
    op<1, floats>("atan", []<class V>(V x) { return atan2(x, splat<V>(1)); }),
    op<1, floats>("sinh", [](auto x) { return sinh(x); }),
    op<1, floats>("cosh", [](auto x) { return cosh(x); }),
    op<1, floats>("asinh", [](auto x) { return asinh(x); }),
    op<1, floats>("acosh", [](auto x) { return acosh(x); }),
    op<1, floats>("atanh", [](auto x) { return atanh(x); }),
    op<1, floats>("lgamma", [](auto x) { return lgamma(x); }),
    op<1, floats>("erf", [](auto x) { return erf(x); }),
    op<1, floats>("normal_cdf", [](auto x) { return normal_cdf(x); }),
    op<1, floats>("log1p", [](auto x) { return log1p(x); }),
    op<1, floats>("expm1", [](auto x) { return expm1(x); }),
    op<1, floats>("floor", [](auto x) { return floor(x); }),
    op<1, floats>("round", [](auto x) { return round(x); }),
    op<2, numbers>("add", [](auto a, auto b) { return a + b; }),
    op<2, numbers>("subtract", [](auto a, auto b) { return a - b; }),
    op<2, numbers>("multiply", [](auto a, auto b) { return a * b; }),
    op<2, numbers>("multiply_no_nan", []<class V>(V x, V by) { return by == 0 ? V{} : x * by; }),
    op<2, floats, 2>("divide", [](auto a, auto b) { return a / b; }),
    op<2, numbers, 1>("power", [](auto a, auto b) { return power(a, b); }),
    op<2, floats>("atan2", [](auto y, auto x) { return atan2(y, x); }),
    op<2, floats>("logaddexp", [](auto a, auto b) { return logaddexp(a, b); }),
    op<2, numbers, 1>("remainder", [](auto a, auto b) { return divmod<false>(a, b); }),
    op<2, numbers, 1>("floor_divide", [](auto a, auto b) { return divmod<true>(a, b); }),
    op<2, bools>("maximum", [](auto a, auto b) { return maximum(a, b); }),
    op<2, bools>("minimum", [](auto a, auto b) { return minimum(a, b); }),
    op<2, numbers>("less", []<class V>(V a, V b) { return one_if<V>(a < b); }),
    op<2, numbers>("less_equal", []<class V>(V a, V b) { return one_if<V>(a <= b); }),
    op<2, bools>("equal", []<class V>(V a, V b) { return one_if<V>(a == b); }),
    op<2, bools>("not_equal", []<class V>(V a, V b) { return one_if<V>(a != b); }),
    op<2, numbers>("relu_backward", []<class V>(V x, V by) { return by <= 0 ? V{} : x; }),
    op<2, floats, 2>("tanh_backward", [](auto x, auto y) { return x * (1 - y * y); }),
    op<2, floats, 2>("sigmoid_backward", [](auto x, auto y) { return x * (y * (1 - y)); }),
    op<3, numbers>("clip",
                   [](auto x, auto low, auto high) { return minimum(maximum(x, low), high); }),
    op<3, numbers>("match", []<class V>(V x, V a, V b) { return a == b ? x : V{}; }),
    op<3, numbers>("where", [](auto condition, auto a, auto b) { return condition != 0 ? a : b; }),
    op<3, floats, 2>("descend", [](auto x, auto grad, auto lr) { return fma(-lr, grad, x); }),
    op<4, floats, 2>("moving_average",
                     [](auto moment, auto x, auto keep, auto take) {
                       return flushed(fma(keep, moment, take * x));
                     }),
    op<4, floats, 2>("moving_square",
                     [](auto moment, auto x, auto keep, auto take) {
                       return flushed(fma(keep, moment, take * x * x));
                     }),
    op<5, floats, 2>("adam", [](auto x, auto mean, auto square, auto lr,
                                auto eps) { return fma(-lr, mean / (sqrt(square) + eps), x); }),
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
    if (std::is_same_v<To, std::uint64_t> && x >= From(0x1p63) && x < From(0x1p64)) return To(x);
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
    } else if (to.col == kSize<To> && from.col == -kSize<From>) {
      for (Index c = 0; c < cols; ++c) out[c] = cast<To>(in[-c]);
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
