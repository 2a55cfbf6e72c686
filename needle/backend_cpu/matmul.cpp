// Runs a planned matrix product. matmul.h says what a rectangle, block, strip and panel are.
//
// Operands are read where they lie, unless packing them into scratch memory will repay its cost.
#include "matmul.h"

#include <atomic>
#include <utility>

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

using Range = Matmul::Range;

constexpr Index kStrip = 24;                 // rows: a whole number of tiles of 6 and of 8
constexpr Index kTallestStrip = 5 * kStrip;  // and the rows of A that are packed at a time
// B's share of the L2 cache, for each byte of a vector: wider vectors come with larger caches.
constexpr Index kBlockBytes = 6400;
constexpr Index kBandRows = 40 * kStrip;  // whose A and C stay in cache from one block to the next
constexpr Index kMaxPanels = 64;          // in a block, which lists them on the stack
constexpr Index kMaxPanelBytes = 4 * kLine;  // across: four vectors, of the widest kind
constexpr Index kDotColumns = 60;  // whole tiles of 5, and a strip of them fits a scratch tile
constexpr Index kDotRows = 256;    // of a single column, which an epilogue then takes at once
constexpr Index kSliceUnit = 16;   // terms: a whole number of vectors, of any kind
constexpr Index kPairedUnit = 32;  // terms: a vector of pairs
constexpr Index kInterleavedDepth = 64;   // terms, whose lines stay in L1 from tile to tile
constexpr Index kCachedBytes = 16 << 10;  // a C this small can stay in L1, and is not prefetched

// Packing B is repaid by the strips that read it. Loads that straddle cache lines cost less than
// scattered rows do, so it takes more strips to repay, and so do panels of one line a row.
constexpr Index kRowsToPackScatteredB = kStrip, kRowsToPackMisalignedB = 2 * kStrip;
constexpr Index kRowsToPackThinPanels = 8 * kStrip;
constexpr Index kPanelsToPackSpreadA = 8;

// Part `part` of `parts` nearly equal shares of `whole`, cut at multiples of `unit`.
Range share(Range whole, Index part, Index parts, Index unit) {
  if (parts == 1) return whole;
  const Index units = ceil_div(whole.size(), unit);
  auto cut = [&](Index i) {
    return std::min(whole.last, whole.first + ceil_div(units * i, parts) * unit);
  };
  return {cut(part), cut(part + 1)};
}

// The part of [0, count) between two fractions of it, cut at the nearest multiples of `unit`.
Range between(Index count, double from, double to, Index unit) {
  auto cut = [&](double x) {
    return x < 1 ? std::min(count, Index(x * count / unit + 0.5) * unit) : count;
  };
  return {cut(from), cut(to)};
}

// Calls f(index, count, offset) on each run of the innermost axis. `index` counts within `range`.
template <class F>
void each_run(const Axes& axes, Range range, F f) {
  const Index length = axes.shape[axes.ndim - 1];
  for (Index at = range.first; at < range.last;) {
    const Index count = std::min(range.last - at, axes.ndim > 1 ? length - at % length : length);
    f(at - range.first, count, axes.offset_of(at, axes.ndim));
    at += count;
  }
}

// Lists the byte offsets of the elements in `range`.
void tabulate(Index* table, const Axes& axes, Range range) {
  each_run(axes, range,
           [=, stride = axes.strides[axes.ndim - 1]](Index at, Index count, Index offset) {
#pragma GCC unroll 4
             for (Index i = 0; i < count; ++i, offset += stride) table[at + i] = offset;
           });
}

Block block_at(const View& matrix, Bases bases, Index row, Index col) {
  const Index* strides = matrix.strides;
  return {matrix.data(bases) + row * strides[0] + col * strides[1], strides[0], strides[1]};
}

}  // namespace

// One product of a batch.
struct Matmul::Operands {
  Bases bases;
  char *c, *a, *b;
  Range terms;  // all of them, or one slice, whose sums go to `c` as they are
};

struct Matmul::Panel {
  Range cols;
  Block b;
};

// Term j of row i is at data + row_offsets[i] + term_offsets[j], whether or not A was packed.
struct Matmul::Strip {
  Range rows, terms;
  bool packed;
  const char* data;
  Index row_offsets[kTallestStrip], term_offsets[kMaxDepth];
};

void Matmul::operator()(Bases bases) const {
  if (batch == 0) return;
  const Index threads = threads_worth();
  auto operands = [&](Index i) {
    return Operands{bases,
                    out.data(bases) + out.offset_of(i, batch_axes),
                    a.data(bases) + a.offset_of(i, batch_axes),
                    b.data(bases) + b.offset_of(i, batch_axes),
                    {0, k}};
  };
  if (method == by_products) {
    run_by_products(bases, threads);
  } else if (is_tiny()) {
    const auto dots = method == by_terms ? loop->dots : loop->plain_dots;
    parallel_range(batch, threads, [&](Index first, Index last) {
      for (Index i = first; i < last; ++i) {
        const Operands at = operands(i);
        dots(m, n, k, {at.c, c_row, size}, {at.a, a_rows.strides[0], a_cols.strides[0]},
             {at.b, b_col, b_row});
      }
    });
  } else if (method == by_winograd) {
    const Index each = batch >= threads ? 1 : threads;
    parallel_range(batch, threads / each, [&](Index first, Index last) {
      for (Index i = first; i < last; ++i)
        (*winograd)(operands(i).c, operands(i).a, operands(i).b, each);
    });
    if (!epilogue.empty()) run_elementwise(epilogue, epilogue_tiling, bases);
  } else if (slices > 1) {
    run_in_slices(operands(0), threads);
  } else if (batch >= threads) {
    parallel_range(batch, threads, [&](Index first, Index last) {
      for (Index i = first; i < last; ++i) run_rectangle(operands(i), {0, m}, {0, n});
    });
  } else {
    for (Index i = 0; i < batch; ++i) run_in_rectangles(operands(i), threads);
  }
}

// A small C with long sums: threads share out the terms, so each reads its own part of A and B.
void Matmul::run_in_slices(const Operands& at, Index threads) const {
  const Index bytes = ceil_div(m * c_row, kLine) * kLine;
  char* sums = scratch(Scratch::partial_sums, slices * bytes);
  parallel_range(slices, threads, [&](Index first, Index last) {
    for (Index i = first; i < last; ++i) {
      const Range terms = share(at.terms, i, slices, kSliceUnit);
      run_rectangle({at.bases, sums + i * bytes, at.a, at.b, terms}, {0, m}, {0, n});
    }
  });
  const MapLoop add = find_map_op("add").loops[out.dtype];
  for (Index row = 0, height = kTileElements / n; row < m; row += height) {
    const Range rows{row, std::min(m, row + height)};
    const Block to = destination(at, row, {0, n});
    auto slice = [&](Index i) { return Block{sums + i * bytes + row * c_row, 0, size}; };
    for (Index i = 1; i < slices; ++i) {
      const Block operands[] = {to, i == 1 ? slice(0) : to, slice(i)};
      add(1, rows.size() * n, operands);
    }
    run_epilogue(at, rows, {0, n});
  }
}

// Whichever way the vectors run, cuts fall between cache lines, if rows start at those. Threads
// that finish their own rectangles take the columns that nobody owns, a few strips at a time.
void Matmul::run_in_rectangles(const Operands& at, Index threads) const {
  const Index across = threads_across(threads), down = std::min(threads / across, m);
  const Index line = kLine / size, parts = across * down, owned = columns_to_own(across);
  const Index row_unit = method == by_rows ? line : 1,
              col_unit = c_row % kLine ? loop->lanes : line;
  const Index chunk = ceil_div(m, kChunks * kStrip) * kStrip;
  alignas(2 * kLine) std::atomic<Index> next_row = 0;
  const LoadBalancer balancer(parts);
  balancer.run([&](Index part) {
    double done = 0;
    auto run = [&](Range rows, Range cols) {
      if (rows.size() && cols.size()) run_rectangle(at, rows, cols);
      done += double(rows.size()) * cols.size();
    };
    const Index top = part - part % down, end = top + down;  // the parts with the same columns
    run(between(m, balancer.before(part, top, end), balancer.before(part + 1, top, end), row_unit),
        between(owned, balancer.before(top, 0, parts), balancer.before(end, 0, parts), col_unit));
    for (Index row; owned < n && (row = next_row.fetch_add(chunk, std::memory_order_relaxed)) < m;)
      run({row, std::min(m, row + chunk)}, {owned, n});
    return done;
  });
}

// The last axis of the batch lies across the lanes. Threads share out strips of the rest.
void Matmul::run_by_products(Bases bases, Index threads) const {
  const int outer = batch_axes - 1;
  const Index width = out.shape[outer], strips = ceil_div(m, kTallestStrip);
  parallel_range(batch / width * strips, threads, [&](Index first, Index last) {
    Strip strip;
    for (Index task = first; task < last; ++task) {
      stop_if_canceled();
      auto start = [&](const View& x) { return x.data(bases) + x.offset_of(task / strips, outer); };
      const Range rows = share({0, m}, task % strips, strips, 1);
      tabulate(strip.row_offsets, a_rows, rows);
      const Block to{start(out) + rows.first * c_row, c_row, size};
      for (Index term = 0; term < k; term += kInterleavedDepth) {
        const Range terms{term, std::min(k, term + kInterleavedDepth)};
        tabulate(strip.term_offsets, a_cols, terms);
        loop->multiply_interleaved({rows.size(),
                                    width,
                                    terms.size(),
                                    start(a),
                                    strip.row_offsets,
                                    strip.term_offsets,
                                    {start(b) + term * b_row, b_row, size},
                                    term ? to : Block{},
                                    to});
      }
    }
  });
}

void Matmul::run_rectangle(const Operands& at, Range rows, Range cols) const {
  if (method <= by_pairs) return run_by_columns(at, rows, cols);
  if (method == by_rows) return run_by_rows(at, rows);
  run_dots(at, rows, cols);
}

void Matmul::run_by_columns(const Operands& at, Range rows, Range cols) const {
  const Index layers = ceil_div(at.terms.size(), layer_depth());
  const Index panel_bytes = lanes_for(ceil_div(at.terms.size(), layers)) * panel_width() * size;
  const Index panels_per_block =
      std::min(kMaxPanels, kBlockBytes * loop->lanes * size / panel_bytes);
  const Index blocks = ceil_div(ceil_div(cols.size(), panel_width()), panels_per_block);
  const Index bands = ceil_div(rows.size(), kBandRows);
  for (Index band = 0; band < bands; ++band)
    for (Index block = 0; block < blocks; ++block)
      for (Index layer = 0; layer < layers; ++layer)
        run_block(at, share(rows, band, bands, kStrip), share(cols, block, blocks, panel_width()),
                  share(at.terms, layer, layers, method == by_pairs ? kPairedUnit : 1));
}

// Adds A[rows, terms] B[terms, cols] to C: each strip of A, times each panel of B.
void Matmul::run_block(const Operands& at, Range rows, Range cols, Range terms) const {
  Panel room[kMaxPanels];
  const std::span panels(room, ceil_div(cols.size(), panel_width()));
  cut_panels(at, cols, terms, worth_packing_b(at, rows), panels);

  Strip strip;
  strip.terms = terms;
  strip.packed = worth_packing_a(panels.size());
  locate_terms(strip);

  const std::size_t together = kMaxPanelBytes / (panel_width() * size);
  const Index height = strip_height(cols.size(), strip.packed || panels.size() > together);
  for (Index row = rows.first; row < rows.last; row += height) {
    stop_if_canceled();
    strip.rows = {row, std::min(rows.last, row + height)};
    locate_rows(at, rows, strip);
    for (std::size_t first = 0; first < panels.size(); first += together)
      multiply(at, strip, panels.subspan(first, std::min(together, panels.size() - first)));
  }
}

// A taller strip uses each panel more often, but an epilogue needs it to fit a scratch tile.
Index Matmul::strip_height(Index cols, bool wide_or_packed) const {
  if (epilogue.empty()) return kTallestStrip;
  if (wide_or_packed) return kStrip;
  return std::min(kTallestStrip, kTileElements / (kStrip * cols) * kStrip);
}

// One panel would read the copy just once. Terms that are only fairly far apart take many to repay.
bool Matmul::worth_packing_a(Index panels) const {
  if (method == by_pairs) return true;
  if (scattered_a()) return panels > 1;
  return spread_a() && epilogue.empty() && panels > kPanelsToPackSpreadA;
}

bool Matmul::worth_packing_b(const Operands& at, Range rows) const {
  if (b_col != size || method == by_pairs)
    return true;  // the tiles cannot load vectors from it at all
  const Index vector = loop->lanes * size;
  const bool misaligned = (reinterpret_cast<std::intptr_t>(at.b) | b_row) % vector != 0;
  const bool thin = panel_width() * size <= kLine && b_row > kMaxPanelBytes;
  return (rows.size() > kRowsToPackScatteredB && scatters(b_row)) ||
         (rows.size() >= kRowsToPackThinPanels && thin) ||
         (rows.size() > kRowsToPackMisalignedB && misaligned);
}

// Tiles load whole vectors, so a panel that ends in part of one is packed, and padded, regardless.
// A single row of A would not repay that. It reads on into B's next row, and drops those lanes.
void Matmul::cut_panels(const Operands& at, Range cols, Range terms, bool pack,
                        std::span<Panel> panels) const {
  const Index lanes = loop->lanes;
  const bool may_read_on = m == 1 && b_row == n * size && (k - terms.last) * n >= lanes;
  char* spare = nullptr;
  for (std::size_t i = 0; i < panels.size(); ++i) {
    Panel& panel = panels[i];
    panel.cols = share(cols, i, panels.size(), lanes);
    panel.b = {at.b + terms.first * b_row + panel.cols.first * b_col, b_row, b_col};
    if (!pack && (panel.cols.size() % lanes == 0 || may_read_on)) continue;
    if (!spare) spare = scratch(Scratch::packed_b, terms.size() * (cols.size() + lanes) * size);
    const Block packed{spare, ceil_div(panel.cols.size(), lanes) * lanes * size, size};
    if (method == by_pairs) {
      pack_pairs_of_b(panel, terms.size(), packed);
    } else {
      loop->pack(terms.size(), panel.cols.size(), packed, panel.b);
    }
    panel.b = packed;
    spare += lanes_for(terms.size()) * packed.row;
  }
}

// A transposed B is rounded a few columns at a time, and those pairs are transposed as floats are.
void Matmul::pack_pairs_of_b(const Panel& panel, Index terms, Block to) const {
  const Bfloat16Loops& bfloat16 = loops().bfloat16;
  Index offsets[kMaxDepth];
  if (b_col == size) {
    tabulate(offsets, terms, b_row);
    return bfloat16.pack_across(terms, panel.cols.size(), to, panel.b.data, offsets);
  }
  const Index lanes = loop->lanes, stride = packed_stride(lanes_for(terms) * size);
  char* pairs = scratch(Scratch::staging, lanes * stride);
  tabulate(offsets, lanes, b_col);
  for (Index col = 0; col < panel.cols.size(); col += lanes) {
    const Index count = std::min(lanes, panel.cols.size() - col);
    bfloat16.pack_along(count, terms, {pairs, stride, size}, panel.b.data + col * b_col, offsets);
    loop->pack(lanes_for(terms), count, {to.data + col * size, to.row, size},
               {pairs, size, stride});
  }
}

// The copy keeps the order of A: its rows, or else its pairs of terms, lie `stride` apart.
void Matmul::pack_pairs_of_a(const Operands& at, Range rows, Range terms, char* to,
                             Index stride) const {
  const Bfloat16Loops& bfloat16 = loops().bfloat16;
  Index offsets[kMaxDepth];
  if (has_contiguous_terms()) {
    tabulate(offsets, a_rows, rows);
    each_run(a_cols, terms, [&](Index term, Index count, Index offset) {
      bfloat16.pack_along(rows.size(), count, {to + term / 2 * size, stride, size}, at.a + offset,
                          offsets);
    });
  } else {
    tabulate(offsets, a_cols, terms);
    each_run(a_rows, rows, [&](Index row, Index count, Index offset) {
      bfloat16.pack_across(terms.size(), count, {to + row * size, stride, size}, at.a + offset,
                           offsets);
    });
  }
}

// Room for the tallest strip.
Block Matmul::packed_a(Index terms) const {
  const Index depth = lanes_for(terms);
  const bool is_transposed = method == by_pairs && !has_contiguous_terms();
  const Index stride = packed_stride((is_transposed ? kTallestStrip : depth) * size);
  char* data = scratch(Scratch::packed_a, (is_transposed ? depth : kTallestStrip) * stride);
  return is_transposed ? Block{data, size, stride} : Block{data, stride, size};
}

void Matmul::locate_terms(Strip& strip) const {
  if (!strip.packed) return tabulate(strip.term_offsets, a_cols, strip.terms);
  const Index count = strip.terms.size();
  tabulate(strip.term_offsets, lanes_for(count), packed_a(count).col);
}

// A is packed several strips at a time: when the first of them comes up.
void Matmul::locate_rows(const Operands& at, Range block_rows, Strip& strip) const {
  if (!strip.packed) {
    strip.data = at.a;
    return tabulate(strip.row_offsets, a_rows, strip.rows);
  }
  const Index row = strip.rows.first, within = (row - block_rows.first) % kTallestStrip;
  const Range rows{row, std::min(row + kTallestStrip, block_rows.last)}, terms = strip.terms;
  const Block packed = packed_a(terms.size());
  if (within == 0 && method == by_pairs) {
    pack_pairs_of_a(at, rows, terms, packed.data, std::max(packed.row, packed.col));
  } else if (within == 0) {
    const Index down = a_rows.strides[0], along = a_cols.strides[0];
    loop->pack(rows.size(), terms.size(), packed,
               {at.a + row * down + terms.first * along, down, along});
  }
  strip.data = packed.data + within * packed.row;
  tabulate(strip.row_offsets, strip.rows.size(), packed.row);
}

// Hands a strip and some panels to the SIMD tiles, which compute to = addend + scale A B. C holds
// the sums from one layer to the next, and the last layer sends them where they are wanted. Narrow
// panels come several at a time, so that the epilogue has long rows to work on.
void Matmul::multiply(const Operands& at, const Strip& strip, std::span<const Panel> panels) const {
  const Range rows = strip.rows, cols{panels.front().cols.first, panels.back().cols.last};
  const bool first_layer = strip.terms.first == at.terms.first;
  const bool last_layer = strip.terms.last == at.terms.last;
  PanelProduct product;
  product.rows = rows.size(), product.depth = lanes_for(strip.terms.size());
  product.a = strip.data, product.a_rows = strip.row_offsets, product.a_cols = strip.term_offsets;
  product.addend = first_layer ? Block{} : c_block(at, rows.first, cols.first);
  product.to = last_layer ? destination(at, rows.first, cols) : c_block(at, rows.first, cols.first);
  if (sgd_update) {
    const auto& [weights, lr] = *sgd_update;
    product.to = product.addend = block_at(weights, at.bases, rows.first, cols.first);
    product.scale = -*reinterpret_cast<const double*>(lr.data(at.bases));
  }
  Block prefetched[1 + kMaxEpilogueOperands];  // the tiles' output, and the epilogue's operands
  std::size_t count = 0;
  if (m * n * size > kCachedBytes) {
    if (stored || sgd_update || !last_layer) prefetched[count++] = product.to;
    if (last_layer)
      for (const View& view : epilogue_operands)
        prefetched[count++] = block_at(view, at.bases, rows.first, cols.first);
  }
  product.prefetched = {prefetched, count};
  // The tiles ask for the line where each of their rows ends. It may start in the one before.
  for (const Block& block : product.prefetched)
    if ((reinterpret_cast<std::intptr_t>(block.data) | block.row) % kLine)
      for (Index r = 0; r < rows.size(); ++r) __builtin_prefetch(block.data + r * block.row);
  for (const Panel& panel : panels) {
    product.cols = panel.cols.size(), product.b = panel.b;
    (method == by_pairs ? loops().bfloat16.multiply : loop->multiply)(product);
    const Index bytes = product.cols * size;
    product.to.data += bytes;
    if (product.addend.data) product.addend.data += bytes;
    for (std::size_t i = 0; i < count; ++i) prefetched[i].data += bytes;
  }
  if (last_layer) run_epilogue(at, rows, cols);
}

// Computes the transpose of C, a panel at a time, from a narrow B and a transposed A.
void Matmul::run_by_rows(const Operands& at, Range rows) const {
  const Index along = a_cols.strides[0], width = panel_width();
  const Index panels = ceil_div(rows.size(), width);
  alignas(kLine) char sums[kNarrow * kMaxPanelBytes];
  const Block transposed{sums, width * size, size};
  Index row_offsets[kNarrow], term_offsets[kMaxDepth];
  tabulate(row_offsets, n, b_col), tabulate(term_offsets, std::min(k, kMaxDepth), b_row);
  for (Index p = 0; p < panels; ++p) {
    const Range span = share(rows, p, panels, loop->lanes);
    for (Index first = at.terms.first; first < at.terms.last; first += kMaxDepth) {
      stop_if_canceled();
      const Index depth = std::min(kMaxDepth, at.terms.last - first);
      Block panel{at.a + span.first * size + first * along, along, size};
      if (span.size() % loop->lanes) {
        const Block packed{scratch(Scratch::packed_b, depth * width * size), width * size, size};
        loop->pack(depth, span.size(), packed, std::exchange(panel, packed));
      }
      loop->multiply({n, span.size(), depth, at.b + first * b_row, row_offsets, term_offsets, panel,
                      first > at.terms.first ? transposed : Block{}, transposed});
    }
    loop->pack(span.size(), n, destination(at, span.first, {0, n}), {sums, size, transposed.row});
    run_epilogue(at, span, {0, n});
  }
}

// by_terms and by_scalars: each element of C is the dot product of a row of A and a column of B.
void Matmul::run_dots(const Operands& at, Range rows, Range cols) const {
  const Index depth = at.terms.size(), down = a_rows.strides[0], along = a_cols.strides[0];
  Block right{at.b + at.terms.first * b_row, b_col, b_row};  // B, transposed
  if (method == by_terms && b_row != size) {
    const Index row = ceil_div(depth * size, kLine) * kLine;
    const Block packed{scratch(Scratch::packed_b, n * row), row, size};
    loop->pack(n, depth, packed, std::exchange(right, packed));
  }
  const auto dots = method == by_terms ? loop->dots : loop->plain_dots;
  const Index height = n == 1 ? kDotRows : kStrip;
  for (Index row = rows.first; row < rows.last; row += height)
    for (Index col = cols.first; col < cols.last; col += kDotColumns) {
      stop_if_canceled();
      const Range strip{row, std::min(rows.last, row + height)};
      const Range span{col, std::min(cols.last, col + kDotColumns)};
      dots(strip.size(), span.size(), depth, destination(at, row, span),
           {at.a + row * down + at.terms.first * along, down, along},
           {right.data + col * right.row, right.row, right.col});
      run_epilogue(at, strip, span);
    }
}

Block Matmul::c_block(const Operands& at, Index row, Index col) const {
  return {at.c + row * c_row + col * size, c_row, size};
}

// Where finished sums go. Those of a slice are only part of the result, and are always kept.
Block Matmul::destination(const Operands& at, Index row, Range cols) const {
  if (stored || at.terms.size() < k) return c_block(at, row, cols.first);
  return scratch_tile(0, cols.size(), out.dtype);
}

// On a part of the product that is still in cache.
void Matmul::run_epilogue(const Operands& at, Range rows, Range cols) const {
  if (!epilogue.empty() && at.terms.size() == k)
    run_tile(epilogue, at.bases, 0, rows.first, rows.size(), cols.first, cols.size());
}

}  // namespace needle
