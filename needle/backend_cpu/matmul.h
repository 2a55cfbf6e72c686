// The matrix product C = A B, where C is m by n and each of its sums has k terms.
//
// matmul_plan.cpp chooses how to compute it, and matmul.cpp does so, by cutting it ever smaller:
//
//   rectangle   the part of C that one thread owns; it needs nothing from the others
//   band        as many of its rows as repay packing B
//   block       the columns of B, and the layer of its rows, that fit the L2 cache together
//   strip       a few rows of A, which sweep the block while they are in cache
//   panel       the columns of the block that fit across the registers
//   tile        the sums that fit in the registers; loops/matmul.h takes over here
//
// The order of every sum follows from the operands' layouts, and not from the number of threads.
#pragma once

#include <optional>
#include <vector>

#include "elementwise.h"
#include "winograd.h"

namespace needle {

// weights -= lr * C, for a scalar learning rate.
struct SgdUpdate {
  View weights, lr;
};

class Matmul {
 public:
  // If the rows are one of several `parts` of a taller product, the bits are those of that one.
  Matmul(const View& out, const View& a, const View& b, bool bfloat16, Index parts = 1);

  // Runs `maps` on each part of C as it is finished. Unless `stored`, that part is in scratch tile
  // 0, and `out` holds no more than partial sums.
  void set_epilogue(std::vector<Map> maps, bool stored);
  void set_epilogue(const SgdUpdate& sgd_update);

  void operator()(Bases bases) const;

  double work() const;
  const char* method_name() const;
  Index slice_count() const { return slices; }

  // A range of rows, of columns or of terms.
  struct Range {
    Index first, last;
    Index size() const { return last - first; }
  };

 private:
  // What the lanes of a vector hold.
  enum Method {
    by_columns,   // neighboring columns of C: the general method
    by_pairs,     // the same, with two neighboring terms in each lane, rounded to bfloat16
    by_rows,      // neighboring rows of C, where it has too few columns to fill a vector
    by_terms,     // neighboring terms of one sum, as in a dot product
    by_products,  // neighboring products of a batch, as in a depthwise convolution
    by_winograd,  // neighboring channels of an image: see winograd.h
    by_scalars,   // nothing: for integers, and for empty sums
  };

  static constexpr Index kNarrow = 12;     // columns: the most that by_rows has room for
  static constexpr Index kMaxDepth = 800;  // terms that are summed in registers before C is touched
  static constexpr Index kPackedDepth = 256;  // the same, when each takes a line of A

  static constexpr std::size_t kMaxEpilogueOperands = 7;

  // Planning
  bool is_narrow() const;
  bool suits_pairs() const;
  bool suits_terms() const;
  bool suits_rows() const;
  bool is_tiny() const;
  bool suits_products() const;
  Method choose_method(bool bfloat16) const;
  Index choose_slices() const;
  Index threads_worth() const;
  Index threads_across(Index threads) const;
  Index columns_to_own(Index across) const;
  static bool scatters(Index stride);

  bool plain_a() const { return a_rows.ndim == 1 && a_cols.ndim == 1; }
  bool has_contiguous_terms() const { return a_cols.strides[a_cols.ndim - 1] == size; }
  Index lanes_for(Index terms) const { return method == by_pairs ? ceil_div(terms, 2) : terms; }
  bool spread_a() const;
  bool scattered_a() const;
  Index layer_depth() const;
  Index panel_width() const { return loop->panel_vectors * loop->lanes; }

  // Running, from the outside in
  struct Operands;
  struct Panel;
  struct Strip;
  void run_in_slices(const Operands& at, Index threads) const;
  void run_in_rectangles(const Operands& at, Index threads) const;
  void run_by_products(Bases bases, Index threads) const;
  void run_rectangle(const Operands& at, Range rows, Range cols) const;
  void run_dots(const Operands& at, Range rows, Range cols) const;
  void run_by_rows(const Operands& at, Range rows) const;
  void run_by_columns(const Operands& at, Range rows, Range cols) const;
  void run_block(const Operands& at, Range rows, Range cols, Range terms) const;
  Index strip_height(Index cols, bool wide_or_packed) const;
  bool worth_packing_a(Index panels) const;
  bool worth_packing_b(const Operands& at, Range rows) const;
  void cut_panels(const Operands& at, Range cols, Range terms, bool pack,
                  std::span<Panel> panels) const;
  void pack_pairs_of_b(const Panel& panel, Index terms, Block to) const;
  void pack_pairs_of_a(const Operands& at, Range rows, Range terms, char* to, Index stride) const;
  Block packed_a(Index terms) const;
  void locate_terms(Strip& strip) const;
  void locate_rows(const Operands& at, Range block_rows, Strip& strip) const;
  void multiply(const Operands& at, const Strip& strip, std::span<const Panel> panels) const;
  Block c_block(const Operands& at, Index row, Index col) const;
  Block destination(const Operands& at, Index row, Range cols) const;
  void run_epilogue(const Operands& at, Range rows, Range cols) const;

  View out, a, b;
  int batch_axes;
  Index batch = 0, m, n, k;
  double multiply_adds = 0;  // in vectors, for one product of the batch
  Index all_rows;            // of the product that this one is a part of
  Index size;                // of an element
  Axes a_rows, a_cols;       // several axes each, if A is a convolution's windows
  Index b_row, b_col, c_row;
  const MatmulLoops* loop;
  Method method = by_scalars;
  Index slices = 1;  // parts that each sum is cut into, for threads to share

  std::optional<Winograd> winograd;

  std::vector<Map> epilogue;
  Tiling epilogue_tiling;               // if it runs after the whole product
  std::vector<View> epilogue_operands;  // those that are worth prefetching
  bool stored = true;
  std::optional<SgdUpdate> sgd_update;  // if done in registers, and not as an epilogue
};

}  // namespace needle
