// The inner loops: all that is compiled once for each instruction set.
// Kernels check arguments, cut the work into blocks and share it out; these do the arithmetic.
#pragma once

#include <array>
#include <span>

#include "view.h"

namespace needle {

struct Block {
  char* data;
  Index row, col;  // strides
};

constexpr int kMaxOperands = 7;

// Operand 0 is the output. Each is contiguous along a row, or an input repeats along it (stride 0).
using MapLoop = void (*)(Index rows, Index cols, const Block* operands);
using ConvertLoop = void (*)(Index rows, Index cols, Block to, Block from);

struct MapOp {
  const char* name;
  int inputs, cost;           // roughly, in additions
  MapLoop loops[kLaneTypes];  // null where the op has no meaning for integers, or none for bools
};

enum Arithmetic { plus, minus, times, subtracted_from, kArithmeticOps };

// For each place in a block, reduces the elements that lie at `reduced` from it. The results, of
// type `result`, are contiguous, and up to a vector of padding follows them.
struct ReduceOp {
  void (*loop)(void* results, Index rows, Index cols, Block from, const Axes& reduced);
  Dtype result;
};
enum Reduction { sum, max, min, argmax, norm, kReductions };

// to = addend + scale A B, for a few rows and one panel of columns. A is read through tables of
// offsets, which serve a transposed matrix and a convolution's windows alike.
struct PanelProduct {
  Index rows, cols, depth;
  const char* a;
  const Index *a_rows, *a_cols;
  Block b;       // readable in whole vectors
  Block addend;  // if null, to = A B
  Block to;
  double scale = 1;
  std::span<const Block> prefetched = {};  // others of the shape of `to`, prefetched tile by tile
};

// Fills such a table with offsets that are evenly spaced.
inline void tabulate(Index* table, Index count, Index stride) {
  for (Index i = 0; i < count; ++i) table[i] = i * stride;
}

struct MatmulLoops {
  Index lanes, panel_vectors;
  void (*multiply)(const PanelProduct&);
  // The same for `cols` separate products of one column each, whose A, B and C interleave.
  void (*multiply_interleaved)(const PanelProduct&);
  // Copies a block into rows `to.row` apart, padded with zeros to whole vectors if they fit.
  void (*pack)(Index rows, Index cols, Block to, Block from);
  // to[i][j] = the dot product of row i of a with row j of b. Their rows are contiguous.
  void (*dots)(Index rows, Index cols, Index depth, Block to, Block a, Block b);
  // The same for any strides, one value at a time. Integers have no other loop.
  void (*plain_dots)(Index rows, Index cols, Index depth, Block to, Block a, Block b);
};

// For products of floats that are rounded to bfloat16. A pair of terms then takes a float's place.
struct Bfloat16Loops {
  void (*multiply)(const PanelProduct&);  // whose depth counts pairs
  // Each rounds `rows` contiguous rows, which start at from + offsets[i], into rows `to.row` apart.
  // The first pairs neighbors in a row, and the second those in neighboring rows.
  using Pack = void (*)(Index rows, Index cols, Block to, const char* from, const Index* offsets);
  Pack pack_along, pack_across;
};

// A row of small squares, `step` apart. Each position in one holds a row of contiguous floats.
struct Squares {
  char* data;
  Index down, across, step;
  bool lacks_last_row = false, lacks_last_column = false;  // which then read as zeros
};

// The linear maps of winograd.cpp.
struct WinogradLoops {
  using Transform = void (*)(Index count, Index channels, const Squares& to, const Squares& from);
  Transform inputs, taps, outputs, output_gradients, tap_gradients;
};

using SoftmaxLossLoop = void (*)(Index rows, Index classes, Block losses, Block grads, Block logits,
                                 const Index* labels);
using RandomLoop = void (*)(char* to, Index first, Index last, std::uint64_t key);

using Word = std::uint32_t;
struct TwisterState {
  static constexpr Index kWords = 624;
  Word key[kWords], position;
};

struct Loops {
  const MapOp* maps;                                            // ends with a null name
  std::array<MapLoop, kArithmeticOps> chains[subtracted_from];  // of floats: second(first(a, b), c)
  ConvertLoop to_lanes[kLaneTypes][kDtypes], from_lanes[kLaneTypes][kDtypes];
  ReduceOp reductions[kDtypes][kReductions];
  MatmulLoops matmul[i64 + 1];
  Bfloat16Loops bfloat16;  // null, but for AVX-512
  WinogradLoops winograd;
  SoftmaxLossLoop softmax_loss[2];
  RandomLoop random[2];
  void (*next_words)(Word* to, Index count, TwisterState&);
  void (*box_muller[2])(Index count, void* first, void* second);  // in place, from uniform values
};

}  // namespace needle
