// Checks a matrix product's operands, and chooses how to compute it.
//
// Each threshold marks a trade-off, which its comment names. The exact values are a matter of
// tuning. Those that choose a method or a number of slices also decide the last bits of a result.
#include <bit>
#include <cstdlib>

#include "kernels.h"
#include "matmul.h"
#include "threads.h"

namespace needle {
namespace {

// by_terms ends each sum by adding up a vector's lanes, which only a long sum repays.
constexpr Index kMinDotTerms = 64;
// Beside a single column, a vector of rows shares that cost.
constexpr Index kMinSharedDotTerms = 4, kMinRowsToShareSums = 16;
// With this few rows or columns, transposing B into panels would cost as much as the product.
constexpr Index kThin = 4;
// by_terms transposes a B whose columns are not contiguous, all of it at once. That needs enough
// rows of A to repay the copy, and a bound on the scratch memory.
constexpr Index kMinRowsToTransposeB = 16, kMaxTransposedTerms = 1 << 16;
// Every column of C adds a sum across lanes to each row, so wider products need longer sums.
constexpr Index kMinTermsPerColumn = 16;

// In a batch, setting up tiles would take longer than this many multiply-adds.
constexpr Index kMaxTinyWork = 64, kMinTinyDotTerms = 24;

// by_rows needs enough rows to fill a panel, and enough terms to repay transposing its result.
constexpr Index kMinRowsInLanes = 64, kMinTermsToTransposeC = 16;

// by_pairs halves the multiply-adds, but packs all of A and B, which the other's size must repay.
constexpr Index kMinRowsToPair = 18, kMinColumnsToPair = 16, kMinTermsToPair = 8;
constexpr Index kMinWorkToPair = 1 << 15, kMaxCachedElements = 1 << 20;

// Each slice has its own copy of C, so C must be small. A wide one is shared out by its columns.
constexpr Index kMaxSlicedElements = 4096, kMaxSlicedColumns = 128;
// Slices must be long, and few, for adding up their copies to cost little beside computing them.
constexpr Index kSliceTerms = 384, kMaxSlices = 16;
constexpr Index kMinTermsPerSide = 2;  // below this, cutting C's longer side shares work as well

// Work is counted in vector multiply-adds. A thread needs this much to repay handing it over.
constexpr double kGrain = 10000;
// A product with fewer rows or columns is bound by reading its other operand, as if it had these.
constexpr Index kMemoryBoundSide = 4;
constexpr double kMapElementsPerMultiplyAdd = 4;  // a map also loads and stores each vector
constexpr Index kTermsPerVisit = 16;              // multiply-adds in a Step's unit of work
// Each thread reads all of its rows of A, and should have this many panels to use them on.
constexpr Index kMinPanelsPerThread = 2, kManyPanels = 16;
// Panels are shared by their rows only if there are a few strips, each worth taking from a queue.
constexpr Index kMinRowsToShare = 48, kMinColumnWorkToShare = 1 << 15;

constexpr Index kPage = 4096;
constexpr Index kCrowdingStride = 1024;  // its multiples reach only 4 of an L1 cache's 64 sets

}  // namespace

Matmul::Matmul(const View& out, const View& a, const View& b, bool bfloat16, Index parts)
    : out(out), a(a), b(b) {
  require(out.dtype <= i64 && a.dtype == out.dtype && b.dtype == out.dtype,
          "matmul: the operands must share a dtype: float32, float64 or int64");
  require(out.ndim >= 2 && b.ndim == out.ndim && a.ndim >= out.ndim,
          "matmul: wrong number of axes");
  loop = &loops().matmul[out.dtype], size = size_of(out.dtype);
  batch_axes = out.ndim - 2;
  const int row = batch_axes, col = batch_axes + 1;
  m = out.shape[row], n = out.shape[col], k = b.shape[row];
  b_row = b.strides[row], b_col = n == 1 ? size : b.strides[col];
  c_row = out.strides[row], all_rows = batch_axes ? m : m * parts;

  // A's rows are as many of its axes as it takes to count to m; the rest are its columns.
  int split = col;
  for (Index rows = a.shape[row]; split < a.ndim - 1 && rows != m;) rows *= a.shape[split++];
  a_rows = a.merged(row, split), a_cols = a.merged(split, a.ndim);

  const bool empty = out.size() == 0;
  require(std::equal(out.shape, out.shape + batch_axes, a.shape) &&
              std::equal(out.shape, out.shape + batch_axes, b.shape) && b.shape[col] == n &&
              (empty || (a_rows.size() == m && a_cols.size() == k)),
          "matmul: the shapes do not fit");
  require(empty || n == 1 || out.strides[col] == size,
          "matmul: the output's rows must be contiguous");
  require(loop->multiply || plain_a(), "matmul: integer operands must be plain matrices");
  if (empty) return;
  winograd = Winograd::plan(out, a, b, all_rows / m);
  batch = out.size() / (m * n), method = choose_method(bfloat16), slices = choose_slices();
  const Index rows = std::max(m, kMemoryBoundSide);
  const Index cols = std::max(n, method <= by_pairs ? loop->lanes : kMemoryBoundSide);
  multiply_adds = double(rows) * cols * k / (method == by_scalars ? 1 : loop->lanes);
}

void Matmul::set_epilogue(std::vector<Map> maps, bool store) {
  require(store || !maps.empty(), "matmul: the product is neither stored nor used");
  for (const Map& map : maps)
    require(batch_axes == 0 && map.out().same_shape(out), "matmul: the epilogue has another shape");
  epilogue = std::move(maps), stored = store;
  if (method == by_winograd && !epilogue.empty()) {  // whose results come in no useful order
    for (Map& map : epilogue)
      for (View& view : map.operands())
        if (!stored && view.kind == View::tile && view.slot == 0) view = out;
    epilogue_tiling = plan_tiles(epilogue);
    return;
  }
  for (Map& map : epilogue)
    for (const View& view : map.operands()) {
      auto is_it = [&](const View& x) { return x.slot == view.slot && x.offset == view.offset; };
      const bool lies_like_c =
          view.kind == View::memory && view.strides[0] && view.strides[1] == size;
      const bool is_new =
          !is_it(out) && std::none_of(epilogue_operands.begin(), epilogue_operands.end(), is_it);
      if (lies_like_c && is_new && epilogue_operands.size() < kMaxEpilogueOperands)
        epilogue_operands.push_back(view);
    }
}

// Where a tile's sums are complete in registers, the update is done there: the weights' memory
// traffic then overlaps the next tile's arithmetic. Anywhere else it is the map that it stands for.
void Matmul::set_epilogue(const SgdUpdate& update) {
  const auto& [weights, lr] = update;
  require(batch_axes == 0 && weights.same_shape(out) && weights.dtype == out.dtype && lr.ndim == 0,
          "matmul: an SGD update needs weights like the product, and a scalar learning rate");
  const bool complete_in_registers = method <= by_pairs && slices == 1 && k <= layer_depth();
  if (complete_in_registers && weights.strides[1] == size && lr.dtype == f64) {
    sgd_update = update, stored = false;
    return;
  }
  View product = out;
  product.kind = View::tile, product.slot = 0;
  Map map;
  for (const View& operand : {weights, weights, product, lr}) map.views[map.count++] = operand;
  map.plan("descend");
  set_epilogue({map}, false);
}

// Rows this far apart each take a page of their own, or crowd into a few sets of the cache.
bool Matmul::scatters(Index stride) {
  return std::abs(stride) >= kPage || (stride != 0 && stride % kCrowdingStride == 0);
}

// Whether only a few terms of a row of A lie in each page.
bool Matmul::spread_a() const {
  return plain_a() && std::abs(a_cols.strides[0]) >= kCrowdingStride;
}

bool Matmul::scattered_a() const {
  return spread_a() && (scatters(a_cols.strides[0]) || k > kPackedDepth);
}

// Where each term takes a cache line of its own in A, a deep layer would not stay in L1.
Index Matmul::layer_depth() const {
  if (method == by_pairs) return has_contiguous_terms() ? kMaxDepth : 2 * kPackedDepth;
  return std::abs(a_cols.strides[a_cols.ndim - 1]) >= kLine ? kPackedDepth : kMaxDepth;
}

// Whether by_columns would leave at least a quarter of its lanes empty.
bool Matmul::is_narrow() const {
  const Index padded = ceil_div(n, loop->lanes) * loop->lanes;
  return n <= kNarrow && 4 * (padded - n) >= padded;
}

// Both operands are packed from contiguous runs, and no pair of terms may lie in two of those.
bool Matmul::suits_pairs() const {
  const Index run = a_cols.shape[a_cols.ndim - 1];
  const bool can_pack_a = has_contiguous_terms()
                              ? a_cols.ndim == 1 || (run % 2 == 0 && run >= kMinTermsToPair)
                              : a_rows.strides[a_rows.ndim - 1] == size;
  // An operand that has left the cache, or a transposed A, takes twice as much to repay.
  const bool is_a_costly = !has_contiguous_terms() || all_rows * k > kMaxCachedElements;
  const bool is_b_costly = k * n > kMaxCachedElements;
  const bool repays = all_rows >= kMinRowsToPair << is_b_costly &&
                      n >= kMinColumnsToPair << is_a_costly && k >= kMinTermsToPair &&
                      double(all_rows) * n * k >= kMinWorkToPair;
  return out.dtype == f32 && repays && can_pack_a && (b_col == size || b_row == size);
}

bool Matmul::suits_terms() const {
  const bool is_matrix_by_vector = n == 1 && all_rows >= kMinRowsToShareSums;
  const Index enough_terms = is_matrix_by_vector ? kMinSharedDotTerms : kMinDotTerms;
  const bool long_contiguous_rows = a_cols.strides[0] == size && k >= enough_terms;
  const bool thin_with_b_transposed = b_row == size && std::min(all_rows, n) <= kThin;
  const bool worth_transposing_b = is_narrow() && all_rows >= kMinRowsToTransposeB &&
                                   k >= kMinTermsPerColumn * n && k <= kMaxTransposedTerms;
  return long_contiguous_rows && (thin_with_b_transposed || worth_transposing_b);
}

bool Matmul::suits_rows() const {
  const bool a_transposed = a_rows.strides[0] == size, c_contiguous = c_row == n * size;
  return is_narrow() && a_transposed && c_contiguous &&
         all_rows >= std::min(kMinRowsInLanes, n * loop->lanes) && k >= kMinTermsToTransposeC;
}

bool Matmul::is_tiny() const { return batch_axes > 0 && plain_a() && m * n * k <= kMaxTinyWork; }

bool Matmul::suits_products() const {
  auto interleaves = [&](const View& x) { return x.strides[batch_axes - 1] == size; };
  return batch_axes > 0 && n == 1 && interleaves(out) && interleaves(a) && interleaves(b);
}

Matmul::Method Matmul::choose_method(bool bfloat16) const {
  if (!loop->multiply || k == 0) return by_scalars;
  if (suits_products()) return by_products;
  if (is_tiny()) {
    const bool are_vectors = k >= kMinTinyDotTerms && a_cols.strides[0] == size && b_row == size;
    return are_vectors ? by_terms : by_scalars;
  }
  if (winograd) return by_winograd;  // which gains as much as by_pairs would
  if (bfloat16 && has_fast_bfloat16() && suits_pairs()) return by_pairs;
  if (a.ndim > out.ndim) return by_columns;  // the others do not read A through tables
  if (suits_terms()) return by_terms;
  return suits_rows() ? by_rows : by_columns;
}

// A power of two, so that the usual numbers of threads get equal shares.
Index Matmul::choose_slices() const {
  const bool small_c = batch_axes == 0 && c_row == n * size && all_rows * n <= kMaxSlicedElements &&
                       n <= kMaxSlicedColumns;
  const bool long_sums = k >= kSliceTerms && k >= kMinTermsPerSide * std::max(all_rows, n);
  if (!small_c || !long_sums || method == by_winograd) return 1;
  return std::bit_floor<std::uint64_t>(std::clamp<Index>(k / kSliceTerms, 2, kMaxSlices));
}

const char* Matmul::method_name() const {
  constexpr const char* names[] = {"by_columns",  "by_pairs",    "by_rows",   "by_terms",
                                   "by_products", "by_winograd", "by_scalars"};
  return names[method];
}

double Matmul::work() const {
  return double(out.size()) * (k / (method == by_scalars ? 1 : kTermsPerVisit) + 1);
}

Index Matmul::threads_worth() const {
  const double map_elements = double(m) * n * (sgd_update ? 1 : epilogue.size());
  return threads_for(batch * (multiply_adds + map_elements / kMapElementsPerMultiplyAdd), kGrain);
}

// Threads split C's columns before its rows: the product that reads a weight and the one that
// updates it then touch the same part of it from the same core. But a tall A outweighs B: its rows
// stay with the cores that the maps before and after give them to, or else are packed only once.
Index Matmul::threads_across(Index threads) const {
  const bool packs_a = method == by_pairs || (scattered_a() && k > kPackedDepth);
  const bool is_tall = m >= n && (has_contiguous_terms() || packs_a);
  if (method == by_rows || is_tall) return 1;
  const Index most = std::min(n / (kMinPanelsPerThread * panel_width()), ceil_div(n * size, kLine));
  Index across = std::clamp<Index>(most, 1, threads);
  while (threads % across) --across;
  return across;
}

// One panel more or less counts where each thread has few. Then each owns as many as the others,
// and those left over go to whoever is free. Each chunk of those reads B again, so it must need no
// packing.
Index Matmul::columns_to_own(Index across) const {
  const Index panels = ceil_div(n, panel_width());
  const bool repays =
      m >= kMinRowsToShare && m * k >= kMinColumnWorkToShare && b_col == size && method != by_pairs;
  if (across == 1 || panels >= kManyPanels * across || !repays) return n;
  return (panels - 1) / across * across * panel_width();
}

}  // namespace needle
