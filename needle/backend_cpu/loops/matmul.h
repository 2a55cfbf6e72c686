// The inner loops of a matrix product.
#pragma once

#include <array>

#include "simd.h"

namespace needle {
namespace {

// A tile's sums live in registers, beside one row of B and one value of A. With 32 registers the
// widest tile is 6 rows by 4 vectors; with 16 it is 6 by 2. Each row of A also takes an address
// register, which caps narrow tiles at 8 rows: just enough sums to hide the latency of an FMA.
constexpr int kPanelVectors = kRegisters / 8;
constexpr int tile_rows(int vectors) { return vectors == kPanelVectors ? 6 : 8; }

// to = addend + scale sums. Each row has `tail` values in its last vector.
template <class V, int Rows, int Vectors>
NEEDLE_INLINE void store_tile(const PanelProduct& p, Index first_row, V (&sums)[Rows][Vectors],
                              Index tail) {
  constexpr Index lanes = kLanes<Lane<V>>;
  if (p.addend.data) {
    const V scale = splat<V>(p.scale);
    const char* from = p.addend.data + first_row * p.addend.row;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i, from += p.addend.row)
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        const char* at = from + j * kVectorBytes;
        const bool whole = j < Vectors - 1 || tail == lanes;
        sums[i][j] = fma(scale, sums[i][j], whole ? load<V>(at) : load_first<V>(at, tail));
      }
  }
  const Index to_row = p.to.row;
  char* to = p.to.data + first_row * to_row;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i, to += to_row)
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      char* at = to + j * kVectorBytes;
      j < Vectors - 1 || tail == lanes ? store(at, sums[i][j]) : store_first(at, sums[i][j], tail);
    }
}

template <class T, class Accumulate, int Rows, int Vectors>
void multiply_tile(const PanelProduct& p, Index first_row) {
  using V = Vec<T>;
  V sums[Rows][Vectors] = {};
  const char* a[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) a[i] = p.a + p.a_rows[first_row + i];
  const char* b = p.b.data;
  const Index b_row = p.b.row;
  auto add_term = [&](Index column) __attribute__((always_inline)) {
    V row[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) row[j] = load<V>(b + j * kVectorBytes);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const V value = splat<V>(load<T>(a[i] + column));
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) Accumulate{}(sums[i][j], value, row[j]);
    }
    b += b_row;
  };
  const Index *column = p.a_cols, *const end = column + p.depth;
  // AVX2's tile has so few FMAs that the loop's own instructions hold back a narrow or shared core.
  // The larger tiles would only spill if they too took four terms at a time.
  if constexpr (kVectorBytes == 32)
    for (const Index* last = end - p.depth % 4; column != last; column += 4)
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) add_term(column[i]);
#pragma GCC unroll 1
  for (; column != end; ++column) add_term(*column);

  const Index tail = p.cols - (Vectors - 1) * kLanes<T>;
  if (tail == kLanes<T>) return store_tile(p, first_row, sums, kLanes<T>);
  store_tile(p, first_row, sums, tail);
}

using TileLoop = void (*)(const PanelProduct&, Index);

// Entry 8 * (vectors - 1) + (rows - 1) is the tile of that size.
template <class T, class Accumulate, std::size_t... I>
constexpr std::array<TileLoop, sizeof...(I)> tile_table(std::index_sequence<I...>) {
  return {
      multiply_tile<T, Accumulate, std::min<int>(I % 8 + 1, tile_rows(I / 8 + 1)), I / 8 + 1>...};
}

template <class T, class Accumulate = AccumulateProducts>
void multiply(const PanelProduct& p) {
  static constexpr auto tiles =
      tile_table<T, Accumulate>(std::make_index_sequence<8 * kPanelVectors>{});
  const int vectors = ceil_div(p.cols, kLanes<T>);
  const Index most = tile_rows(vectors);
  for (Index row = 0; row < p.rows;) {
    const Index left = p.rows - row;
    // Two middling tiles are faster than a full one and a sliver.
    const Index rows = left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
    for (const Block& block : p.prefetched)
      for (Index at = vectors * kVectorBytes - 1; at >= 0; at -= 64) {
        const char* line = block.data + row * block.row + at;
        for (Index r = 0; r < rows; ++r, line += block.row) __builtin_prefetch(line);
      }
    tiles[8 * (vectors - 1) + rows - 1](p, row);
    row += rows;
  }
}

// Five rows suit the usual windows of 9, 25 and 49 taps. A short tile repeats its last row.
template <class T>
void multiply_interleaved(const PanelProduct& p) {
  using V = Vec<T>;
  constexpr int kRows = 5;
  for (Index row = 0; row < p.rows; row += kRows) {
    const Index rows = std::min<Index>(kRows, p.rows - row);
    auto tile = [&](Index at, auto read, auto write) __attribute__((always_inline)) {
      V sums[kRows] = {};
      const char *a[kRows], *b = p.b.data + at;
#pragma GCC unroll 5
      for (Index i = 0; i < kRows; ++i) a[i] = p.a + p.a_rows[row + std::min(i, rows - 1)] + at;
      for (Index k = 0; k < p.depth; ++k, b += p.b.row) {
        const V factor = read(b);
#pragma GCC unroll 5
        for (int i = 0; i < kRows; ++i) sums[i] = fma(read(a[i] + p.a_cols[k]), factor, sums[i]);
      }
#pragma GCC unroll 5
      for (int i = 0; i < kRows; ++i) {
        if (i >= rows) break;
        char* to = p.to.data + (row + i) * p.to.row + at;
        write(to, p.addend.data ? sums[i] + read(to) : sums[i]);
      }
    };
    const Index tail = p.cols % kLanes<T>, whole = (p.cols - tail) * kSize<T>;
    for (Index at = 0; at < whole; at += kVectorBytes)
      tile(at, [](const char* x) { return load<V>(x); }, [](char* x, V v) { store(x, v); });
    if (tail)
      tile(
          whole, [=](const char* x) { return load_first<V>(x, tail); },
          [=](char* x, V v) { store_first(x, v, tail); });
  }
}

// Transposes a square of lanes by lanes in registers: log2(lanes) perfect shuffles. AVX2 shuffles
// quickly only within each half of a vector, so there the halves change places last.
template <class V, int N>
NEEDLE_INLINE void transpose(V (&square)[N]) {
  V next[N];
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (N == 8) {
#pragma GCC unroll 2
    for (auto [to, from] : {std::pair{next, square}, std::pair{square, next}})
#pragma GCC unroll 4
      for (int i : {0, 1, 4, 5}) {
        to[i + i % 4] = _mm256_unpacklo_ps(from[i], from[i + 2]);
        to[i + i % 4 + 1] = _mm256_unpackhi_ps(from[i], from[i + 2]);
      }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      next[i] = i < 4 ? _mm256_permute2f128_ps(square[i], square[i + 4], 0x20)
                      : _mm256_permute2f128_ps(square[i - 4], square[i], 0x31);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) square[i] = next[i];
    return;
  }
#endif
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = zip<0>(square[i], square[i + N / 2]);
      next[2 * i + 1] = zip<1>(square[i], square[i + N / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) square[i] = next[i];
  }
}

template <class T>
NEEDLE_INLINE void pack_square(Index rows, Index cols, Index room, Block to, Block from) {
  using V = Vec<T>;
  constexpr int n = kLanes<T>;
  V square[n];
#pragma GCC unroll 16
  for (int c = 0; c < n; ++c)
    square[c] = c < cols ? load_first<V>(from.data + c * from.col, rows) : V{};
  transpose(square);
#pragma GCC unroll 16
  for (int r = 0; r < n; ++r)
    if (r < rows) store_first(to.data + r * to.row, square[r], room);
}

template <class T>
void pack(Index rows, Index cols, Block to, Block from) {
  using V = Vec<T>;
  constexpr Index lanes = kLanes<T>, kRowsAhead = 16;
  auto room = [&](Index c) { return std::min(lanes, to.row / kSize<T> - c); };
  if (from.row == kSize<T> && from.col != kSize<T>) {
    for (Index c = 0; c < cols; c += lanes)
      for (Index r = 0; r < rows; r += lanes) {
        const Block target{to.data + r * to.row + c * kSize<T>, to.row, 0};
        const Block source{from.data + r * from.row + c * from.col, 0, from.col};
        if (r + lanes <= rows && c + lanes <= cols) {
          pack_square<T>(lanes, lanes, lanes, target, source);  // which compiles with no masks
        } else {
          pack_square<T>(std::min(lanes, rows - r), std::min(lanes, cols - c), room(c), target,
                         source);
        }
      }
    return;
  }
  for (Index r = 0; r < rows; ++r, to.data += to.row, from.data += from.row) {
    Index c = 0;
    if (from.col == kSize<T>)
      for (; c + lanes <= cols; c += lanes) {
        // Its last byte: if a row straddles lines, the panel before has fetched the first.
        __builtin_prefetch(from.data + kRowsAhead * from.row + (c + lanes) * kSize<T> - 1);
        store(to.data + c * kSize<T>, load<V>(from.data + c * kSize<T>));
      }
    for (; c < cols; c += lanes)
      store_first(to.data + c * kSize<T>,
                  load_strided<V>(from.data + c * from.col, from.col, std::min(lanes, cols - c)),
                  room(c));
  }
}

// Also prefetches the rows of `a` that are `ahead` further on.
template <class T, int Rows, int Cols>
void dot_tile(Index depth, Block to, Block a, Block b, Index ahead) {
  using V = Vec<T>;
  constexpr Index lanes = kLanes<T>, run = 256 * lanes;  // short runs keep a long sum accurate
  for (Index k = 0; k < depth;) {
    const bool first = k == 0;
    const Index end = std::min(depth, k + run);
    V sums[Rows][Cols] = {};
    auto add = [&](auto read) __attribute__((always_inline)) {
      V left[Rows];
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) {
        left[i] = read(a.data + i * a.row + k * kSize<T>);
        __builtin_prefetch(a.data + (i + ahead) * a.row + k * kSize<T>, 0, 2);
      }
#pragma GCC unroll 5
      for (int j = 0; j < Cols; ++j) {
        const V right = read(b.data + j * b.row + k * kSize<T>);
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i) sums[i][j] = fma(left[i], right, sums[i][j]);
      }
    };
    for (; k + lanes <= end; k += lanes) add([](const char* at) { return load<V>(at); });
    if (k < end) add([&](const char* at) { return load_first<V>(at, end - k); });
    k = end;
#pragma GCC unroll 20
    for (int i = 0; i < Rows * Cols; ++i) {
      T* at = reinterpret_cast<T*>(to.data + i / Cols * to.row + i % Cols * to.col);
      *at = sum_lanes(sums[i / Cols][i % Cols]) + (first ? 0 : *at);
    }
  }
}

template <class T, int Rows, int Cols = 5>
void dot_rows(Index cols, Index depth, Block to, Block a, Block b, Index ahead = Rows) {
  for (; cols >= Cols; cols -= Cols, to.data += Cols * to.col, b.data += Cols * b.row)
    dot_tile<T, Rows, Cols>(depth, to, a, b, std::exchange(ahead, 2 * Rows));
  if constexpr (Cols > 1)
    if (cols > 0) dot_rows<T, Rows, Cols - 1>(cols, depth, to, a, b, ahead);
}

// A vector of dot products with one b, as `dot_tile` sums them. They share the sums across lanes.
template <class T>
void short_dots(Index depth, char* to, Block a, const char* b) {
  using V = Vec<T>;
  constexpr int lanes = kLanes<T>;
  V sums[lanes] = {};
  for (Index k = 0; k < depth; k += lanes) {
    const Index count = std::min<Index>(lanes, depth - k), at = k * kSize<T>;
    const V right = load_first<V>(b + at, count);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i)
      sums[i] = fma(load_first<V>(a.data + i * a.row + at, count), right, sums[i]);
  }
  store(to, sum_lanes_of_each<lanes / 2>(sums, std::make_index_sequence<lanes>{}) + 0);
}

template <class T>
void dots(Index rows, Index cols, Index depth, Block to, Block a, Block b) {
  constexpr int tall = kRegisters / 8, lanes = kLanes<T>;
  if (cols == 1 && to.row == kSize<T> && depth <= 8 * lanes)
    for (; rows >= lanes; rows -= lanes, to.data += kVectorBytes, a.data += lanes * a.row)
      short_dots<T>(depth, to.data, a, b.data);
  for (; rows >= tall; rows -= tall, to.data += tall * to.row, a.data += tall * a.row)
    dot_rows<T, tall>(cols, depth, to, a, b);
  for (; rows > 0; --rows, to.data += to.row, a.data += a.row)
    dot_rows<T, 1>(cols, depth, to, a, b);
}

template <class T>
void plain_dots(Index rows, Index cols, Index depth, Block to, Block a, Block b) {
  for (Index i = 0; i < rows; ++i)
    for (Index j = 0; j < cols; ++j) {
      T sum = 0;
      for (Index k = 0; k < depth; ++k)
        sum += load<T>(a.data + i * a.row + k * a.col) * load<T>(b.data + j * b.row + k * b.col);
      store(to.data + i * to.row + j * to.col, sum);
    }
}

}  // namespace
}  // namespace needle
