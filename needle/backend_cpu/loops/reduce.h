// Reductions. An accumulator reduces each lane on its own, and can then combine its lanes.
#pragma once

#include "map.h"
#include "matmul.h"

namespace needle {
namespace {

template <class T>
struct Sum;

template <>
struct Sum<Index> {
  using Result = Index;
  static constexpr Index identity = 0;
  Vec<Index> total{};
  void add(Vec<Index> x) { total += x; }
  void write(Index* to) const { store(to, total); }
  Index combined() const { return sum_lanes(total); }
};

// Floats are summed as doubles.
template <>
struct Sum<float> {
  using Result = double;
  static constexpr float identity = 0;
  Vec<double> low{}, high{};
  void add(Vec<float> x) { low += widened<0>(x), high += widened<1>(x); }
  void write(double* to) const { store(to, low), store(to + kLanes<double>, high); }
  double combined() const { return sum_lanes(low + high); }
};

// Doubles carry the rounding error of each addition along (Knuth's two-sum).
template <>
struct Sum<double> {
  using Result = double;
  static constexpr double identity = 0;
  Vec<double> total{}, error{};
  void add(Vec<double> x) {
    Vec<double> next = total + x, taken = next - total;
    error += (total - (next - taken)) + (x - taken);
    total = next;
  }
  Vec<double> corrected() const { return error == error ? total + error : total; }
  void write(double* to) const { store(to, corrected()); }
  double combined() const { return sum_lanes(corrected()); }
};

// The square root of the sum of squares, with no overflow or underflow on the way.
template <class T>
struct Norm;

// The square of any float is within the range of a double.
template <>
struct Norm<float> {
  using Result = double;
  static constexpr float identity = 0;
  Vec<double> low{}, high{};
  void add(Vec<float> x) {
    const Vec<double> a = widened<0>(x), b = widened<1>(x);
    low = fma(a, a, low), high = fma(b, b, high);
  }
  void write(double* to) const { store(to, sqrt(low)), store(to + kLanes<double>, sqrt(high)); }
  double combined() const { return std::sqrt(sum_lanes(low + high)); }
};

// Doubles are also summed scaled down and scaled up, for when the plain sum is out of range.
template <>
struct Norm<double> {
  using Result = double;
  using V = Vec<double>;
  static constexpr double identity = 0, kUp = 0x1p600, kDown = 0x1p-600;
  Sum<double> plain;
  V large{}, small{};
  void add(V x) {
    // The floor is negligible beside a sum that overflows, and avoids slow subnormal squares.
    const V down = at_least(splat<V>(0x1p100), abs(x)) * kDown, up = x * kUp;
    plain.add(x * x), large = fma(down, down, large), small = fma(up, up, small);
  }
  static V root(V plain, V large, V small) {
    const auto overflows = plain > Limits<V>::max(), underflows = plain < 0x1p-900;
    const V scale = overflows ? splat<V>(kUp) : underflows ? splat<V>(kDown) : splat<V>(1);
    return sqrt(overflows ? large : underflows ? small : plain) * scale;
  }
  void write(double* to) const { store(to, root(plain.corrected(), large, small)); }
  double combined() const {
    auto total = [](V v) { return splat<V>(sum_lanes(v)); };
    return root(total(plain.corrected()), total(large), total(small))[0];
  }
};

template <class T>
constexpr T kHighest =
    std::is_integral_v<T> ? std::numeric_limits<T>::max() : std::numeric_limits<T>::infinity();
template <class T>
constexpr T kLowest = std::is_integral_v<T> ? std::numeric_limits<T>::min() : -kHighest<T>;

template <class T, bool Largest>
struct Extreme {
  using Result = T;
  static constexpr T identity = Largest ? kLowest<T> : kHighest<T>;
  Vec<T> best = splat<Vec<T>>(identity);
  static Vec<T> pick(Vec<T> a, Vec<T> b) { return Largest ? maximum(a, b) : minimum(a, b); }
  void add(Vec<T> x) { best = pick(best, x); }
  void write(T* to) const { store(to, best); }
  T combined() const { return across_lanes(best, pick); }
};

// The first largest value, or the first NaN.
template <class T>
struct Argmax {
  using Result = Index;
  using V = Vec<T>;
  static constexpr T identity = kLowest<T>;
  V best = splat<V>(identity);
  Bits<V> position{}, seen{};
  void add(V x) {
    const Bits<V> if_number = x <= best ? position : seen;
    position = best == best ? if_number : position;
    best = maximum(best, x);
    seen += 1;
  }
  void write(Index* to) const {
    const auto wide = __builtin_convertvector(position, Vec<Index, kLanes<T>>);
    std::memcpy(to, &wide, sizeof wide);
  }
  Index combined() const {
    const T top = across_lanes(best, [](V a, V b) { return maximum(a, b); });
    Index first = kHighest<Index>;
    for (Index i = 0; i < kLanes<T>; ++i)
      if (best[i] == top || best[i] != best[i])
        first = std::min<Index>(first, position[i] * kLanes<T> + i);
    return first;
  }
};

// Calls f(start, length, stride) on each run of the innermost axis.
template <class F>
NEEDLE_INLINE void each_run(const char* from, const Axes& axes, F f) {
  const int inner = axes.ndim - 1;
  Index runs = 1;
  for (int i = 0; i < inner; ++i) runs *= axes.shape[i];
  for (Index run = 0; run < runs; ++run)
    f(from + axes.offset_of(run, inner), axes.shape[inner], axes.strides[inner]);
}

// n values that are `stride` apart, then `fill`. Small integers are widened here, in the registers.
template <class T, class Stored>
NEEDLE_INLINE Vec<T> load_as(const char* from, Index stride, Index n, T fill = 0) {
  if constexpr (std::is_same_v<T, Stored>) return load_strided<Vec<T>>(from, stride, n, fill);
  Vec<T> v = splat<Vec<T>>(fill);
  for (Index i = 0; i < n; ++i) v[i] = cast<T>(load<Stored>(from + i * stride));
  return v;
}

// A whole vector of neighbors.
template <class T, class Stored>
NEEDLE_INLINE Vec<T> load_as(const char* from) {
  if constexpr (std::is_same_v<T, Stored>) return load<Vec<T>>(from);
  T wide[kLanes<T>];
  for (Index i = 0; i < kLanes<T>; ++i) wide[i] = cast<T>(load<Stored>(from + i * kSize<Stored>));
  return load<Vec<T>>(wide);
}

constexpr Index kPrefetchBytes = 8192;

// Neighboring results share a vector: lane i reduces column i. The last vector has `tail` lanes.
template <class T, class Stored, class Accumulator, int Vectors>
NEEDLE_INLINE void reduce_down(typename Accumulator::Result* results, const char* from, Index tail,
                               const Axes& reduced) {
  constexpr Index step = kLanes<T> * kSize<Stored>;
  Accumulator accumulators[Vectors];
  each_run(from, reduced, [&](const char* run, Index n, Index stride) {
    for (Index i = 0; i < n; ++i, run += stride) {
      for (int v = 0; v < Vectors; ++v) __builtin_prefetch(run + v * step + kPrefetchBytes, 0, 2);
      for (int v = 0; v < Vectors - 1; ++v) accumulators[v].add(load_as<T, Stored>(run + v * step));
      const char* last = run + (Vectors - 1) * step;
      accumulators[Vectors - 1].add(tail == kLanes<T>
                                        ? load_as<T, Stored>(last)
                                        : load_as<T, Stored>(last, kSize<Stored>, tail));
    }
  });
  for (int v = 0; v < Vectors; ++v) accumulators[v].write(results + v * kLanes<T>);
}

// Runs of at most a vector are transposed, so that each has a lane to itself.
template <class T, class Accumulator>
void reduce_short_runs(typename Accumulator::Result* results, Block runs, Index count,
                       Index length) {
  constexpr Index lanes = kLanes<T>;
  for (Index first = 0; first < count; first += lanes, runs.data += lanes * runs.col) {
    Vec<T> values[lanes];
    pack_square<T>(length, std::min(lanes, count - first), lanes,
                   {reinterpret_cast<char*>(values), kVectorBytes, 0}, runs);
    Accumulator accumulator;
    for (Index i = 0; i < length; ++i) accumulator.add(values[i]);
    accumulator.write(results + first);
  }
}

template <class T, class Stored, class Accumulator>
NEEDLE_INLINE void reduce_row(typename Accumulator::Result* results, const char* from, Index cols,
                              Index col, const Axes& reduced) {
  using V = Vec<T>;
  constexpr Index lanes = kLanes<T>;
  if constexpr (std::is_floating_point_v<T>)
    if (reduced.ndim == 1 && reduced.strides[0] == kSize<T> && reduced.shape[0] <= lanes)
      return reduce_short_runs<T, Accumulator>(results, {const_cast<char*>(from), 0, col}, cols,
                                               reduced.shape[0]);
  Index c = 0;
  if (col == kSize<Stored>) {
    if constexpr (std::is_floating_point_v<T>) {  // for every integer type, it is slow to compile
      for (; c + 3 * lanes < cols; c += 4 * lanes)
        reduce_down<T, Stored, Accumulator, 4>(results + c, from + c * col,
                                               std::min(lanes, cols - c - 3 * lanes), reduced);
      for (; c + lanes < cols; c += 2 * lanes)
        reduce_down<T, Stored, Accumulator, 2>(results + c, from + c * col,
                                               std::min(lanes, cols - c - lanes), reduced);
    }
    for (; c < cols; c += lanes)
      reduce_down<T, Stored, Accumulator, 1>(results + c, from + c * col, std::min(lanes, cols - c),
                                             reduced);
  }
  // Argmax counts vectors, so over several axes it takes each value alone, in all its lanes.
  const bool singly = std::is_same_v<Accumulator, Argmax<T>> && reduced.ndim > 1;
  for (; c < cols; ++c) {
    Accumulator accumulator;
    each_run(from + c * col, reduced, [&](const char* run, Index n, Index stride) {
      Index i = 0;
      if (singly)
        for (; i < n; ++i) accumulator.add(splat<V>(cast<T>(load<Stored>(run + i * stride))));
      if constexpr (requires { Accumulator::pick; })  // whose latency would bound the loop below
        for (; stride == kSize<Stored> && i + 4 * lanes <= n; i += 4 * lanes) {
          auto at = [&](Index v) { return load_as<T, Stored>(run + (i + v * lanes) * stride); };
          constexpr auto pick = Accumulator::pick;
          accumulator.add(pick(pick(at(0), at(1)), pick(at(2), at(3))));
        }
      if (stride == kSize<Stored>)
        for (; i + lanes <= n; i += lanes) accumulator.add(load_as<T, Stored>(run + i * stride));
      for (; i < n; i += lanes)
        accumulator.add(load_as<T, Stored>(run + i * stride, stride, std::min(lanes, n - i),
                                           Accumulator::identity));
    });
    results[c] = singly ? accumulator.combined() / lanes : accumulator.combined();
  }
}

template <class T, class Stored, class Accumulator>
void reduce_loop(void* to, Index rows, Index cols, Block from, const Axes& reduced) {
  auto* results = static_cast<typename Accumulator::Result*>(to);
  for (Index r = 0; r < rows; ++r)
    reduce_row<T, Stored, Accumulator>(results + r * cols, from.data + r * from.row, cols, from.col,
                                       reduced);
}

}  // namespace
}  // namespace needle
