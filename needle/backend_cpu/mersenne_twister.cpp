// The draws of needle.torch. torch/mersenne_twister.py has the same ones in numpy.
#include <cmath>
#include <numeric>

#include "kernels.h"

namespace needle {
namespace {

constexpr Index kChunk = 512;  // values that are drawn at once

// Calls f(i, bits) for each i below `count`. Of two words, the first is the upper half.
template <class Bits, class F>
void each_draw(Index count, TwisterState& state, F f) {
  constexpr Index width = sizeof(Bits) / sizeof(Word);
  Word words[width * kChunk];
  for (Index first = 0; first < count; first += kChunk) {
    const Index run = std::min(kChunk, count - first);
    loops().next_words(words, width * run, state);
    for (Index i = 0; i < run; ++i)
      f(first + i,
        width == 1 ? words[i] : Bits(std::uint64_t(words[2 * i]) << 32 | words[2 * i + 1]));
  }
}

constexpr std::uint64_t kLow53 = (std::uint64_t(1) << 53) - 1;

double fraction(Word bits) { return std::int32_t(bits & 0xffffff) * 0x1p-24; }
double fraction(std::uint64_t bits) { return std::int64_t(bits & kLow53) * 0x1p-53; }

template <class T>
void uniform(T* out, Index count, TwisterState& state, T low, T high) {
  using Bits = std::conditional_t<sizeof(T) == 4, Word, std::uint64_t>;
  each_draw<Bits>(count, state, [=](Index i, Bits bits) {
    const T value = fraction(bits) * (high - low) + low;
    out[i] = value == high ? low : value;
  });
}

// In each block of 16, the first 8 values are paired with the last 8.
template <class T>
void to_normal(T* values, Index count, T mean, T std) {
  T halves[2][kChunk / 2];
  for (; count > 0; count -= kChunk, values += kChunk) {
    const Index rows = std::min(kChunk, count) / 8;
    for (Index row = 0; row < rows; ++row)
      std::copy_n(values + 8 * row, 8, halves[row % 2] + row / 2 * 8);
    loops().box_muller[sizeof(T) == 8](4 * rows, halves[0], halves[1]);
    for (Index row = 0; row < rows; ++row)
      for (Index i = 0; i < 8; ++i)
        values[8 * row + i] = halves[row % 2][row / 2 * 8 + i] * std + mean;
  }
}

template <class T>
void normal(T* out, Index count, TwisterState& state, T mean, T std) {
  require(count >= 16, "draw: needs at least 16 normal values");
  uniform<T>(out, count, state, 0, 1);
  to_normal(out, count - count % 16, mean, std);
  if (count % 16) normal(out + count - 16, 16, state, mean, std);
}

template <class T>
T* contiguous(const View& out, Dtype dtype) {
  require(out.dtype == dtype && out.ndim == 1 && (out.size() <= 1 || out.strides[0] == sizeof(T)),
          "draw: the output must be a contiguous vector of the right dtype");
  return reinterpret_cast<T*>(out.offset);
}

}  // namespace

void draw_uniform(const View& out, TwisterState& state, double low, double high) {
  if (out.dtype == f32)
    return uniform<float>(contiguous<float>(out, f32), out.size(), state, low, high);
  uniform(contiguous<double>(out, f64), out.size(), state, low, high);
}

void draw_normal(const View& out, TwisterState& state, double mean, double std) {
  if (out.dtype == f32)
    return normal<float>(contiguous<float>(out, f32), out.size(), state, mean, std);
  normal(contiguous<double>(out, f64), out.size(), state, mean, std);
}

void draw_integers(const View& out, TwisterState& state, Index low, std::uint64_t range) {
  require(range > 0, "draw: the range is empty");
  Index* values = contiguous<Index>(out, i64);
  auto set = [=]<class Bits>(Index i, Bits bits) {
    values[i] = low + std::uint64_t(bits % Bits(range));
  };
  range < 1 << 28 ? each_draw<Word>(out.size(), state, set)
                  : each_draw<std::uint64_t>(out.size(), state, set);
}

void draw_bernoulli(const View& out, TwisterState& state, double p) {
  require(p >= 0 && p <= 1, "draw: a probability must be from 0 to 1");
  bool* values = contiguous<bool>(out, boolean);
  const std::uint64_t limit = std::ceil(p * 0x1p53);
  each_draw<std::uint64_t>(
      out.size(), state, [=](Index i, std::uint64_t bits) { values[i] = (bits & kLow53) < limit; });
}

void draw_permutation(const View& out, TwisterState& state) {
  Index *values = contiguous<Index>(out, i64), n = out.size();
  std::iota(values, values + n, 0);
  each_draw<Word>(n - 1, state,
                  [=](Index i, Word bits) { std::swap(values[i], values[i + bits % (n - i)]); });
}

}  // namespace needle
