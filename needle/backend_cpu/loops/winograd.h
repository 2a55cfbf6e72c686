// The transforms of Winograd's F(2x2, 3x3). Each is one small linear map, along both axes in turn.
#pragma once

#include <array>

#include "simd.h"

namespace needle {
namespace {

template <int N>
using Line = std::array<Vec<float>, N>;

template <int From, int To, Line<To> (*Map)(const Line<From>&)>
void transform(Index count, Index channels, const Squares& to_squares,
               const Squares& from_squares) {
  using V = Vec<float>;
  const Squares to = to_squares, from = from_squares;
  auto square = [&](Index item, Index c, auto read, auto write) __attribute__((always_inline)) {
    const char* source = from.data + item * from.step + c * kSize<float>;
    char* target = to.data + item * to.step + c * kSize<float>;
    Line<From> columns[To];
#pragma GCC unroll 4
    for (int i = 0; i < From; ++i) {
      Line<From> row;
#pragma GCC unroll 4
      for (int j = 0; j < From; ++j) row[j] = read(source + i * from.down + j * from.across, i, j);
      const Line<To> mapped = Map(row);
#pragma GCC unroll 4
      for (int j = 0; j < To; ++j) columns[j][i] = mapped[j];
    }
#pragma GCC unroll 4
    for (int j = 0; j < To; ++j) {
      const Line<To> mapped = Map(columns[j]);
#pragma GCC unroll 4
      for (int i = 0; i < To; ++i) write(target + i * to.down + j * to.across, mapped[i], i, j);
    }
  };
  auto has = [](const Squares& x, int i, int j, int last) {
    return !(x.lacks_last_row && i == last) && !(x.lacks_last_column && j == last);
  };
  const bool are_whole = has(from, 0, 0, 0) && has(to, 0, 0, 0);
  for (Index item = 0; item < count; ++item) {
    Index c = 0;
    for (; are_whole && c + kLanes<float> <= channels; c += kLanes<float>)
      square(
          item, c, [](const char* at, int, int) { return load<V>(at); },
          [](char* at, V v, int, int) { store(at, v); });
    for (; c < channels; c += kLanes<float>) {
      const Index n = std::min(kLanes<float>, channels - c);
      square(
          item, c,
          [&](const char* at, int i, int j) {
            return has(from, i, j, From - 1) ? load_first<V>(at, n) : V{};
          },
          [&](char* at, V v, int i, int j) {
            if (has(to, i, j, To - 1)) store_first(at, v, n);
          });
    }
  }
}

NEEDLE_INLINE Line<4> from_inputs(const Line<4>& d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}

NEEDLE_INLINE Line<4> from_taps(const Line<3>& g) {
  return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
}

NEEDLE_INLINE Line<2> to_outputs(const Line<4>& m) {
  return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]};
}

// These are the transposes of the last two.
NEEDLE_INLINE Line<4> from_output_gradients(const Line<2>& y) {
  return {y[0], y[0] + y[1], y[0] - y[1], -y[1]};
}

NEEDLE_INLINE Line<3> to_tap_gradients(const Line<4>& m) {
  return {m[0] + (m[1] + m[2]) * 0.5f, (m[1] - m[2]) * 0.5f, m[3] + (m[1] + m[2]) * 0.5f};
}

constexpr WinogradLoops kWinogradLoops = {
    transform<4, 4, from_inputs>, transform<3, 4, from_taps>, transform<4, 2, to_outputs>,
    transform<2, 4, from_output_gradients>, transform<4, 3, to_tap_gradients>};

}  // namespace
}  // namespace needle
