// The matrix product C = A B.
//
// Each thread owns a rectangle of C and needs nothing from the others. It walks B in blocks that
// fit its L2 cache, and sweeps each block with one strip of A's rows after another. Operands are
// read where they lie, unless a copy will repay its cost. Threads split C's columns before its
// rows: the product that reads a weight and the one that updates it then touch the same part of it
// from the same core.
//
// The order of every sum depends on the shapes alone, and so not on the number of threads.
#include <bit>
#include <cstdlib>
#include <utility>

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

constexpr Index kStrip = 24;  // rows: a whole number of tiles of 6 and of 8
constexpr Index kTallestStrip = 5 * kStrip;
constexpr Index kMaxDepth = 800;  // terms that are summed in registers before C is touched
constexpr Index kPackedRows = 4 * kStrip, kPackedDepth = 256;  // of A, packed at a time
constexpr Index kBlockBytes = 400 << 10;  // of B; the rest of an L2 cache is for A and C
constexpr Index kMaxPanels = 64;
constexpr Index kDotColumns = 60;  // whole tiles of 5, and a strip of them fits a scratch tile
constexpr Index kNarrow = 12;      // columns
constexpr Index kLine = 64;
constexpr double kGrain = 10000;  // vector multiply-adds

struct Range {
  Index first, last;
  Index size() const { return last - first; }
};

// Part `part` of `parts` nearly equal shares of `whole`, cut at multiples of `unit`.
Range share(Range whole, Index part, Index parts, Index unit) {
  if (parts == 1) return whole;
  const Index units = ceil_div(whole.size(), unit);
  // The first share is the caller's, who starts soonest: it gets any spare unit.
  auto cut = [&](Index i) {
    return std::min(whole.last, whole.first + ceil_div(units * i, parts) * unit);
  };
  return {cut(part), cut(part + 1)};
}

// Lists the byte offsets of the elements in `range`.
void tabulate(Index* table, const Axes& axes, Range range) {
  const int inner = axes.ndim - 1;
  const Index length = axes.shape[inner], stride = axes.strides[inner];
  for (Index at = range.first; at < range.last;) {
    const Index count = std::min(range.last - at, inner ? length - at % length : length);
    const Index start = axes.offset_of(at, axes.ndim);
    for (Index i = 0; i < count; ++i) *table++ = start + i * stride;
    at += count;
  }
}

// Rows this far apart crowd into a few sets of the cache, or each take a page of their own.
bool scatters(Index stride) {
  return std::abs(stride) >= 4096 || (stride != 0 && stride % 1024 == 0);
}

struct Matmul {
  View out, a, b;
  Chain then;
  bool stored;
  int batch_axes;
  Index m, n, k, size;
  Axes a_rows, a_cols;
  Index b_row, b_col, c_row;
  // Tiles put C's columns in the lanes of a vector. Where C has too few of them to fill one, or B
  // would be packed for just a few rows, the lanes hold A's rows or the terms of each sum instead.
  enum { by_columns, by_rows, by_terms, by_scalars } method = by_columns;
  Index slices = 1;
  const MatmulLoops* loop;

  struct Operands {
    Bases bases;
    char *c, *a, *b;
    Range depth;  // the terms to sum: all of them, or one slice, whose sums go to `c` as they are
  };

  bool plain_a() const { return a_rows.ndim == 1 && a_cols.ndim == 1; }

  bool scattered_a() const { return plain_a() && scatters(a_cols.strides[0]); }

  Block c_block(const Operands& at, Index row, Index col) const {
    return {at.c + row * c_row + col * size, c_row, size};
  }

  Block destination(const Operands& at, Index row, Range cols) const {
    return stored || at.depth.size() < k ? c_block(at, row, cols.first)
                                         : Chain::tile(0, cols.size(), out.dtype);
  }

  void finish(const Operands& at, Range rows, Range cols) const {
    if (!then.empty() && at.depth.size() == k)
      then.run_tile(at.bases, 0, rows.first, rows.size(), cols.first, cols.size());
  }

  void run_dots(const Operands& at, Range rows, Range cols) const {
    const Index depth = at.depth.size(), down = a_rows.strides[0], along = a_cols.strides[0];
    Block right{at.b + at.depth.first * b_row, b_col, b_row};  // B, transposed
    if (method == by_terms && b_row != size) {
      const Index row = ceil_div(depth * size, kLine) * kLine;
      const Block packed{scratch(Scratch::packed_b, n * row), row, size};
      loop->pack(n, depth, packed, std::exchange(right, packed));
    }
    for (Index row = rows.first; row < rows.last; row += kStrip)
      for (Index col = cols.first; col < cols.last; col += kDotColumns) {
        const Range strip{row, std::min(rows.last, row + kStrip)};
        const Range span{col, std::min(cols.last, col + kDotColumns)};
        (method == by_terms ? loop->dots : loop->plain_dots)(
            strip.size(), span.size(), depth, destination(at, row, span),
            {at.a + row * down + at.depth.first * along, down, along},
            {right.data + col * right.row, right.row, right.col});
        finish(at, strip, span);
      }
  }

  // Computes the transpose of C, a panel at a time, from a narrow B and a transposed A.
  void run_by_rows(const Operands& at, Range rows) const {
    const Index along = a_cols.strides[0], width = loop->panel_vectors * loop->lanes;
    const Index panels = ceil_div(rows.size(), width);
    alignas(kLine) char sums[kNarrow * 4 * kLine];
    const Block transposed{sums, width * size, size};
    Index row_offsets[kNarrow], col_offsets[kMaxDepth];
    for (Index i = 0; i < n; ++i) row_offsets[i] = i * b_col;
    for (Index i = 0; i < std::min(k, kMaxDepth); ++i) col_offsets[i] = i * b_row;
    for (Index p = 0; p < panels; ++p) {
      const Range span = share(rows, p, panels, loop->lanes);
      for (Index first = at.depth.first; first < at.depth.last; first += kMaxDepth) {
        const Index depth = std::min(kMaxDepth, at.depth.last - first);
        Block panel{at.a + span.first * size + first * along, along, size};
        if (span.size() % loop->lanes) {
          const Block packed{scratch(Scratch::packed_b, depth * width * size), width * size, size};
          loop->pack(depth, span.size(), packed, std::exchange(panel, packed));
        }
        loop->multiply({n, span.size(), depth, at.b + first * b_row, row_offsets, col_offsets,
                        panel, first > at.depth.first ? transposed : Block{}, transposed});
      }
      loop->pack(span.size(), n, destination(at, span.first, {0, n}), {sums, size, transposed.row});
      finish(at, span, {0, n});
    }
  }

  // Adds A[rows, depth] B[depth, cols] to C.
  void run_block(const Operands& at, Range rows, Range cols, Range depth) const {
    const Index lanes = loop->lanes, vector = lanes * size;
    const Index panels = ceil_div(ceil_div(cols.size(), lanes), loop->panel_vectors);
    const bool misaligned = (reinterpret_cast<std::intptr_t>(at.b) | b_row) % vector != 0;
    const bool pack_b = b_col != size || (rows.size() > kStrip && scatters(b_row)) ||
                        (rows.size() > 2 * kStrip && misaligned);
    Range panel_cols[kMaxPanels];
    Block panel_b[kMaxPanels];
    char* spare = nullptr;
    for (Index p = 0; p < panels; ++p) {
      const Range span = panel_cols[p] = share(cols, p, panels, lanes);
      panel_b[p] = {at.b + depth.first * b_row + span.first * b_col, b_row, b_col};
      if (!pack_b && span.size() % lanes == 0) continue;
      if (!spare) spare = scratch(Scratch::packed_b, depth.size() * (cols.size() + lanes) * size);
      const Block packed{spare, ceil_div(span.size(), lanes) * vector, size};
      loop->pack(depth.size(), span.size(), packed, panel_b[p]);
      panel_b[p] = packed;
      spare += depth.size() * packed.row;
    }

    Index row_offsets[kTallestStrip], col_offsets[kMaxDepth];
    const bool pack_a = scattered_a() && panels > 1;
    const Index packed_row = kPackedRows * size + kLine;  // an odd number of lines
    if (pack_a) {
      for (Index i = 0; i < kStrip; ++i) row_offsets[i] = i * size;
      for (Index i = 0; i < depth.size(); ++i) col_offsets[i] = i * packed_row;
    } else {
      tabulate(col_offsets, a_cols, depth);
    }

    const bool in_cache = m * n * size <= 16 << 10;
    const bool first = depth.first == at.depth.first, last = depth.last == at.depth.last;
    // A plain step of descent is done in registers, where its memory traffic overlaps the next
    // tile.
    const auto descent =
        depth.size() == k && !stored ? then.as_descent(at.bases, out.dtype) : std::nullopt;
    // One narrow panel takes taller strips, so that its tiles still repay the cost of a chain.
    const Index height =
        panels > 1 ? kStrip
                   : std::min(kTallestStrip, kTileElements / (kStrip * cols.size()) * kStrip);
    for (Index row = rows.first; row < rows.last; row += height) {
      const Range strip{row, std::min(rows.last, row + height)};
      char* left = at.a;
      if (pack_a) {
        left = scratch(Scratch::packed_a, kPackedDepth * packed_row);
        const Index down = a_rows.strides[0], along = a_cols.strides[0];
        const Index within = (row - rows.first) % kPackedRows;
        if (within == 0)
          loop->pack(depth.size(), std::min(kPackedRows, rows.last - row), {left, packed_row, size},
                     {at.a + row * down + depth.first * along, along, down});
        left += within * size;
      } else {
        tabulate(row_offsets, a_rows, strip);
      }
      for (Index p = 0; p < panels; ++p) {
        const Range span = panel_cols[p];
        const Block partial = c_block(at, row, span.first);
        Product product{strip.size(), span.size(), depth.size(), left,
                        row_offsets,  col_offsets, panel_b[p],   first ? Block{} : partial,
                        partial};
        product.far = !in_cache;
        if (descent) {
          product.to = product.addend = descent->weights;
          product.to.data = product.addend.data += row * descent->weights.row + span.first * size;
          product.scale = -descent->rate;
        } else if (last) {
          product.to = destination(at, row, span);
          product.far &= stored;
          if (!in_cache) then.prefetch_tile(at.bases, row, strip.size(), span.first, span.size());
        }
        loop->multiply(product);
        if (last && !descent) finish(at, strip, span);
      }
    }
  }

  void run_rectangle(const Operands& at, Range rows, Range cols) const {
    if (method == by_rows) return run_by_rows(at, rows);
    if (method != by_columns) return run_dots(at, rows, cols);
    const Index layers = ceil_div(at.depth.size(), scattered_a() ? kPackedDepth : kMaxDepth);
    const Index panel = loop->panel_vectors * loop->lanes;
    const Index most_panels =
        std::min(kMaxPanels, kBlockBytes / (ceil_div(at.depth.size(), layers) * panel * size));
    const Index blocks = ceil_div(ceil_div(cols.size(), panel), most_panels);
    for (Index block = 0; block < blocks; ++block)
      for (Index layer = 0; layer < layers; ++layer)
        run_block(at, rows, share(cols, block, blocks, panel), share(at.depth, layer, layers, 1));
  }

  // A small C with long sums: threads share out the terms, so each reads its own part of A and B.
  void run_in_slices(const Operands& at, Index threads) const {
    const Index bytes = ceil_div(m * c_row, kLine) * kLine;
    char* sums = scratch(Scratch::partial_sums, slices * bytes);
    parallel_range(slices, threads, [&](Index first, Index last) {
      for (Index i = first; i < last; ++i)
        run_rectangle({at.bases, sums + i * bytes, at.a, at.b, share(at.depth, i, slices, 16)},
                      {0, m}, {0, n});
    });
    const MapLoop add = find_map_op("add").loops[out.dtype];
    for (Index row = 0, height = kTileElements / n; row < m; row += height) {
      const Range strip{row, std::min(m, row + height)};
      const Block to = destination(at, row, {0, n});
      for (Index i = 1; i < slices; ++i) {
        const Block slice{sums + i * bytes + row * c_row, 0, size};
        const Block operands[] = {to, i > 1 ? to : Block{sums + row * c_row, 0, size}, slice};
        add(1, strip.size() * n, operands);
      }
      finish(at, strip, {0, n});
    }
  }

  void choose_method() {
    method = !loop->multiply || k == 0 ? by_scalars : by_columns;
    const bool small = batch_axes == 0 && m * n <= 4096 && n <= 128 && c_row == n * size;
    slices = small && k >= std::max<Index>(384, 2 * std::max(m, n))
                 ? std::bit_floor<std::uint64_t>(std::clamp<Index>(k / 384, 2, 16))
                 : 1;
    if (method == by_scalars || !plain_a()) return;
    const bool narrow = n <= kNarrow && 4 * n <= 3 * ceil_div(n, loop->lanes) * loop->lanes;
    const bool packable = narrow && m >= 16 && k >= 16 * n && k <= 1 << 16;
    if (a_cols.strides[0] == size && k >= 64 &&
        (packable || (b_row == size && std::min(m, n) <= 4)))
      method = by_terms;
    else if (narrow && a_rows.strides[0] == size && c_row == n * size && m >= 64 && k >= 16)
      method = by_rows;
  }

  double vector_work() const {
    // A product with few rows is bound by reading B, as if it had more.
    const double products = double(std::max<Index>(m, 4)) *
                            std::max<Index>(n, method == by_columns ? loop->lanes : 4) * k;
    return (method == by_scalars ? products : products / loop->lanes) +
           (then.empty() ? 0 : then.work() / 4);
  }

  void operator()(Bases bases) const {
    if (out.size() == 0) return;
    const Index batch = out.size() / (m * n), threads = threads_for(batch * vector_work(), kGrain);
    auto operands = [&](Index i) {
      return Operands{bases,
                      out.data(bases) + out.offset_of(i, batch_axes),
                      a.data(bases) + a.offset_of(i, batch_axes),
                      b.data(bases) + b.offset_of(i, batch_axes),
                      {0, k}};
    };
    if (slices > 1) return run_in_slices(operands(0), threads);
    if (batch >= threads)
      return parallel_range(batch, threads, [&](Index first, Index last) {
        for (Index i = first; i < last; ++i) run_rectangle(operands(i), {0, m}, {0, n});
      });
    // Cuts fall between cache lines, and leave each thread enough columns to fill its registers.
    const Index unit = kLine / size;
    Index across = std::clamp<Index>(n / (loop->panel_vectors * loop->lanes * 2), 1, threads);
    across = method == by_rows ? 1 : std::min(across, ceil_div(n, unit));
    while (threads % across) --across;
    const Index down = std::min(threads / across, m);
    for (Index i = 0; i < batch; ++i)
      parallel(across * down, [&](Index part) {
        run_rectangle(operands(i), share({0, m}, part / across, down, method == by_rows ? unit : 1),
                      share({0, n}, part % across, across, unit));
      });
  }
};

}  // namespace

Step plan_matmul(const View& out, const View& a, const View& b, Chain then, bool stored) {
  require(out.dtype < kLaneTypes && a.dtype == out.dtype && b.dtype == out.dtype,
          "matmul: the operands must share a dtype: float32, float64 or int64");
  require(out.ndim >= 2 && b.ndim == out.ndim && a.ndim >= out.ndim,
          "matmul: wrong number of axes");
  Matmul p;
  p.out = out, p.a = a, p.b = b, p.then = std::move(then), p.stored = stored;
  p.loop = &loops().matmul[out.dtype], p.size = size_of(out.dtype);
  const int batch = p.batch_axes = out.ndim - 2;
  p.m = out.shape[batch], p.n = out.shape[batch + 1], p.k = b.shape[batch];
  p.b_row = b.strides[batch], p.b_col = p.n == 1 ? p.size : b.strides[batch + 1];
  p.c_row = out.strides[batch];

  int split = batch + 1;
  while (split < a.ndim - 1 && a.merged(batch, split).size() != p.m) ++split;
  p.a_rows = a.merged(batch, split), p.a_cols = a.merged(split, a.ndim);
  require(std::equal(out.shape, out.shape + batch, a.shape) &&
              std::equal(out.shape, out.shape + batch, b.shape) && b.shape[batch + 1] == p.n &&
              (out.size() == 0 || (p.a_rows.size() == p.m && p.a_cols.size() == p.k)),
          "matmul: the shapes do not fit");
  require(out.size() == 0 || p.n == 1 || out.strides[batch + 1] == p.size,
          "matmul: the output's rows must be contiguous");
  require(p.then.empty() ? stored
                         : batch == 0 && p.then.axes().ndim == 2 &&
                               std::equal(out.shape, out.shape + 2, p.then.axes().shape),
          "matmul: the chain that follows has another shape");
  require(p.loop->multiply || p.plain_a(), "matmul: integer operands must be plain matrices");

  if (out.size() > 0) p.choose_method();
  const double work = double(out.size()) * (p.k / 16 + 1);
  return {std::move(p), work};
}

}  // namespace needle
