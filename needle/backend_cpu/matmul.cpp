// The matrix product C = A B.
//
// Each thread owns a rectangle of C and needs nothing from the others. It walks B in blocks that
// fit its L2 cache, and sweeps each block with one strip of A's rows after another. Operands are
// read where they lie, unless a copy will repay its cost. Threads split C's columns before its
// rows: the product that reads a weight and the one that updates it then touch the same part of it
// from the same core.
//
// The order of every sum depends on the shapes alone, and so not on the number of threads.
#include <cstdlib>

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

constexpr Index kStrip = 24;  // rows: a whole number of tiles of 6 and of 8
constexpr Index kMaxDepth = 400;
constexpr Index kBlockBytes = 400 << 10;
constexpr Index kMaxPanels = 64;
constexpr Index kLine = 64;
constexpr double kGrain = 1 << 13;  // vector multiply-adds

struct Range {
  Index first, last;
  Index size() const { return last - first; }
};

// Part `part` of `parts` nearly equal shares of `whole`, cut at multiples of `unit`.
Range share(Range whole, Index part, Index parts, Index unit) {
  if (parts == 1) return whole;
  const Index units = ceil_div(whole.size(), unit);
  return {whole.first + units * part / parts * unit,
          std::min(whole.last, whole.first + units * (part + 1) / parts * unit)};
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
  bool swapped = false;  // computing the transpose of a column, which is laid out alike
  bool by_dots;
  const MatmulLoops* loop;

  struct Operands {
    Bases bases;
    char *c, *a, *b;
  };

  bool plain_a() const { return a_rows.ndim == 1 && a_cols.ndim == 1; }

  Block c_block(const Operands& at, Index row, Index col) const {
    return {at.c + row * c_row + col * size, c_row, size};
  }

  Block destination(const Operands& at, Index row, Range cols) const {
    return stored ? c_block(at, row, cols.first) : Chain::tile(0, cols.size(), out.dtype);
  }

  void finish(const Operands& at, Range rows, Range cols) const {
    if (swapped) std::swap(rows, cols);
    if (!then.empty()) then.run_tile(at.bases, 0, rows.first, rows.size(), cols.first, cols.size());
  }

  void run_dots(const Operands& at, Range rows, Range cols) const {
    for (Index row = rows.first; row < rows.last; row += kStrip) {
      const Range strip{row, std::min(rows.last, row + kStrip)};
      for (Index col = cols.first; col < cols.last; col += 64) {
        const Range panel{col, std::min(cols.last, col + 64)};
        const Block to = destination(at, row, panel);
        const Block left{at.a + row * a_rows.strides[0], a_rows.strides[0], a_cols.strides[0]};
        const Block right{at.b + col * b_col, b_col, b_row};
        if (strip.size() >= panel.size()) {
          for (Index j = 0; j < panel.size(); ++j)
            loop->dots(strip.size(), k, {to.data + j * size, to.row, 0}, left,
                       {right.data + j * right.row, 0, right.col});
        } else {
          for (Index i = 0; i < strip.size(); ++i)
            loop->dots(panel.size(), k, {to.data + i * to.row, size, 0}, right,
                       {left.data + i * left.row, 0, left.col});
        }
        finish(at, strip, panel);
      }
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

    Index row_offsets[kStrip], col_offsets[kMaxDepth];
    const bool pack_a = plain_a() && scatters(a_cols.strides[0]) && panels > 1;
    const Index packed_row = ceil_div(kStrip * size, kLine) * kLine;
    if (pack_a) {
      for (Index i = 0; i < kStrip; ++i) row_offsets[i] = i * size;
      for (Index i = 0; i < depth.size(); ++i) col_offsets[i] = i * packed_row;
    } else {
      tabulate(col_offsets, a_cols, depth);
    }

    const bool first = depth.first == 0, last = depth.last == k;
    for (Index row = rows.first; row < rows.last; row += kStrip) {
      const Range strip{row, std::min(rows.last, row + kStrip)};
      char* left = at.a;
      if (pack_a) {
        left = scratch(Scratch::packed_a, kMaxDepth * packed_row);
        const Index down = a_rows.strides[0], along = a_cols.strides[0];
        loop->pack(depth.size(), strip.size(), {left, packed_row, size},
                   {at.a + row * down + depth.first * along, along, down});
      } else {
        tabulate(row_offsets, a_rows, strip);
      }
      for (Index p = 0; p < panels; ++p) {
        const Range span = panel_cols[p];
        const Block partial = c_block(at, row, span.first);
        loop->multiply({strip.size(), span.size(), depth.size(), left, row_offsets, col_offsets,
                        panel_b[p], first ? Block{} : partial,
                        last ? destination(at, row, span) : partial});
        if (last) finish(at, strip, span);
      }
    }
  }

  void run_rectangle(const Operands& at, Range rows, Range cols) const {
    if (by_dots) return run_dots(at, rows, cols);
    const Index layers = ceil_div(k, kMaxDepth), panel = loop->panel_vectors * loop->lanes;
    const Index most_panels =
        std::min(kMaxPanels, kBlockBytes / (ceil_div(k, layers) * panel * size));
    const Index blocks = ceil_div(ceil_div(cols.size(), panel), most_panels);
    for (Index block = 0; block < blocks; ++block)
      for (Index layer = 0; layer < layers; ++layer)
        run_block(at, rows, share(cols, block, blocks, panel), share({0, k}, layer, layers, 1));
  }

  double vector_work() const {
    // A product with few rows is bound by reading B, as if it had more.
    return by_dots ? 4.0 * m * n * ceil_div(k, loop->lanes)
                   : double(std::max<Index>(m, 4)) * ceil_div(n, loop->lanes) * k;
  }

  void operator()(Bases bases) const {
    if (out.size() == 0) return;
    const Index batch = out.size() / (m * n), threads = threads_for(batch * vector_work(), kGrain);
    auto operands = [&](Index i) {
      return Operands{bases, out.data(bases) + out.offset_of(i, batch_axes),
                      a.data(bases) + a.offset_of(i, batch_axes),
                      b.data(bases) + b.offset_of(i, batch_axes)};
    };
    if (batch >= threads)
      return parallel_range(batch, threads, [&](Index first, Index last) {
        for (Index i = first; i < last; ++i) run_rectangle(operands(i), {0, m}, {0, n});
      });
    // Cuts fall between cache lines, and leave each thread enough columns to fill its registers.
    const Index unit = kLine / size;
    Index across = std::clamp<Index>(n / (loop->panel_vectors * loop->lanes * 2), 1, threads);
    across = std::min(across, ceil_div(n, unit));
    while (threads % across) --across;
    const Index down = std::min(threads / across, m);
    for (Index i = 0; i < batch; ++i)
      parallel(across * down, [&](Index part) {
        run_rectangle(operands(i), share({0, m}, part / across, down, 1),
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

  const bool along_k = p.plain_a() && p.a_cols.strides[0] == p.size && p.b_row == p.size;
  p.by_dots = !p.loop->multiply || p.k == 0 || (along_k && std::min(p.m, p.n) <= 4 && p.k >= 64);
  if (!p.by_dots && p.n == 1 && p.plain_a() && p.a_rows.strides[0] == p.size && p.c_row == p.size) {
    p.swapped = true;
    std::swap(p.a, p.b), std::swap(p.m, p.n), std::swap(p.a_cols.strides[0], p.b_row);
    p.a_rows.shape[0] = 1;
  }
  const double work = double(out.size()) * (p.k / 16 + 1);
  return {std::move(p), work};
}

}  // namespace needle
