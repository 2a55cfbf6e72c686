// Elementwise ops over one shape, run a tile at a time so that intermediates stay in cache.
// An eager op is a chain of one; jit builds longer ones, and hangs them on matrix products.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "loops.h"

namespace needle {

constexpr Index kTileElements = 2048;
constexpr int kMaxTiles = 8;

const MapOp& find_map_op(std::string_view name);

class Chain {
 public:
  // Appends operands[0] = op(operands[1], ...). Inputs broadcast to the output's shape.
  void add(std::string_view op, const View* operands, int count);

  // Sorts and merges axes so that rows are as long as the layouts allow.
  void simplify();

  void run(Bases bases) const;

  // Runs part of the last two axes, at flat position `outer` of the others.
  void run_tile(Bases bases, Index outer, Index row, Index rows, Index col, Index cols) const;

  // Asks for the memory that run_tile will write, in a chain of two axes.
  void prefetch_tile(Bases bases, Index row, Index rows, Index col, Index cols) const;

  // If this chain is just weights -= rate * (tile 0), in `dtype` and on contiguous rows: its terms.
  struct Descent {
    Block weights;
    double rate;
  };
  std::optional<Descent> as_descent(Bases bases, Dtype dtype) const;

  bool empty() const { return stages_.empty(); }
  const Axes& axes() const { return views_.front(); }
  double work() const { return double(axes().size()) * stages_.size(); }

  // The calling thread's scratch tile `slot`, as rows of `cols` elements.
  static Block tile(int slot, Index cols, Dtype dtype);

 private:
  struct Stage {
    MapLoop loop;
    Dtype lane;
    bool is_copy;
    int first, count;  // its operands, in views_
  };
  void swap_axes(int i, int j);

  std::vector<Stage> stages_;
  std::vector<View> views_;
  Index tile_rows_ = 1, tile_cols_ = 1;
};

}  // namespace needle
