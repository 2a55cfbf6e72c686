#include "chain.h"

#include <cstdlib>
#include <unordered_map>
#include <utility>

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

// The odd cache lines keep neighbouring tiles out of each other's sets.
constexpr Index kTileBytes = kTileElements * 8 + 5 * 64;
constexpr double kGrain = 32768;

// A float output sets the type to compute in. Otherwise the inputs do, arrays before scalars.
Dtype lane_type(const View* operands, int count) {
  if (is_float(operands[0].dtype)) return operands[0].dtype;
  Dtype lane = i64;
  for (int i = 1; i < count; ++i)
    if (operands[i].kind != View::scalar && is_float(operands[i].dtype) && lane != f64)
      lane = operands[i].dtype;
  for (int i = 1; i < count; ++i)
    if (lane == i64 && is_float(operands[i].dtype)) lane = f64;
  return lane;
}

// Gives `view` the target's shape, and at least two axes.
void broadcast(View& view, const Axes& target) {
  require(view.ndim <= target.ndim, "map: an input has more axes than the output");
  const int ndim = std::max(target.ndim, 2);
  for (int back = 1; back <= ndim; ++back) {
    const Index n = back <= target.ndim ? target.shape[target.ndim - back] : 1;
    const Index own = back <= view.ndim ? view.shape[view.ndim - back] : 1;
    require(own == n || own == 1, "map: an input does not broadcast to the output");
    const bool moves = own != 1 && view.kind == View::memory;
    view.strides[ndim - back] = moves ? view.strides[view.ndim - back] : 0;
    view.shape[ndim - back] = n;
  }
  view.ndim = ndim;
}

}  // namespace

const MapOp& find_map_op(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const MapOp*> ops;
    for (const MapOp* op = loops().maps; op->name; ++op) ops[op->name] = op;
    return ops;
  }();
  auto found = by_name.find(name);
  require(found != by_name.end(), "map: no such op");
  return *found->second;
}

void Chain::add(std::string_view name, const View* operands, int count) {
  const MapOp& op = find_map_op(name);
  require(count == op.inputs + 1, "map: wrong number of inputs");
  require(operands[0].kind != View::scalar, "map: the output must be an array");
  const Dtype lane = lane_type(operands, count);
  require(op.loops[lane], "map: this op needs floating-point values");
  const int first = views_.size();
  stages_.push_back({op.loops[lane], lane, name == "copy", first, count});
  views_.insert(views_.end(), operands, operands + count);
  for (int i = first; i < first + count; ++i) {
    View& view = views_[i];
    broadcast(view, operands[0]);
    if (view.kind == View::scalar && view.dtype != lane) {
      auto given = view.value;
      loops().to_lanes[lane][view.dtype](1, 1, {reinterpret_cast<char*>(&view.value), 0, 0},
                                         {reinterpret_cast<char*>(&given), 0, 0});
      view.dtype = lane;
    }
  }
  const View& out = views_[first];
  require(std::equal(out.shape, out.shape + out.ndim, axes().shape, axes().shape + axes().ndim),
          "map: the ops of a chain differ in shape");
}

void Chain::swap_axes(int i, int j) {
  for (View& view : views_) {
    std::swap(view.shape[i], view.shape[j]);
    std::swap(view.strides[i], view.strides[j]);
  }
}

void Chain::simplify() {
  const View& out = views_[stages_.back().first];
  auto rank = [&](int axis) {
    return out.shape[axis] == 1 ? INT64_MAX : std::abs(out.strides[axis]);
  };
  for (int i = 1; i < out.ndim; ++i)
    for (int j = i; j > 0 && rank(j - 1) < rank(j); --j) swap_axes(j - 1, j);

  // Axes gather at the inner end; each one that merges leaves an axis of length 1 behind.
  int inner = out.ndim - 1;
  for (int axis = inner - 1; axis >= 0 && out.shape[axis] != 1; --axis) {
    auto continues = [&](const View& v) {
      return v.strides[axis] == v.strides[inner] * v.shape[inner];
    };
    if (std::all_of(views_.begin(), views_.end(), continues)) {
      for (View& view : views_) view.shape[inner] *= std::exchange(view.shape[axis], 1);
    } else {
      swap_axes(axis, --inner);
    }
  }
  const int ndim = std::max(out.ndim - inner, 2), dropped = out.ndim - ndim;
  for (View& view : views_) {
    std::copy_n(view.shape + dropped, ndim, view.shape);
    std::copy_n(view.strides + dropped, ndim, view.strides);
    view.ndim = ndim;
  }

  const int row = ndim - 2, col = ndim - 1;
  // Few and short rows make tiles too small to pay for themselves: borrow a longer axis.
  for (int axis = row - 1; axis >= 0 && out.shape[row] * out.shape[col] < 256; --axis)
    if (out.shape[axis] > out.shape[row]) swap_axes(axis, row);
  auto transposed = [&](const View& v) {
    return v.strides[row] != 0 && std::abs(v.strides[row]) < std::abs(v.strides[col]);
  };
  const bool square = out.shape[row] > 1 && std::any_of(views_.begin(), views_.end(), transposed);
  tile_cols_ = std::clamp<Index>(out.shape[col], 1, square ? 64 : kTileElements);
  tile_rows_ = kTileElements / tile_cols_;
}

Block Chain::tile(int slot, Index cols, Dtype dtype) {
  char* tiles = scratch(Scratch::tiles, kMaxTiles * kTileBytes);
  return {tiles + slot * kTileBytes, cols * size_of(dtype), size_of(dtype)};
}

// An operand that the loop cannot read as it lies, for its dtype or its strides, is staged:
// converted into a contiguous tile of the lane type first, or out of one afterwards.
void Chain::run_tile(Bases bases, Index outer, Index row, Index rows, Index col, Index cols) const {
  const int last = axes().ndim - 1;
  for (const Stage& stage : stages_) {
    const Index size = size_of(stage.lane);
    Block blocks[kMaxOperands], unstaged_out{};
    bool done = false;
    for (int i = 0; i < stage.count; ++i) {
      const View& view = views_[stage.first + i];
      Block& block = blocks[i];
      if (view.kind == View::memory) {
        block = {view.data(bases), view.strides[last - 1], view.strides[last]};
        block.data += view.offset_of(outer, last - 1) + row * block.row + col * block.col;
        if (cols == 1) block.col = size_of(view.dtype);
        if (rows == 1) block.row = 0;
      } else if (view.kind == View::tile) {
        block = tile(view.slot, cols, view.dtype);
      } else {
        block = {const_cast<char*>(reinterpret_cast<const char*>(&view.value)), 0, 0};
      }
      const bool single = i > 0 && block.row == 0 && block.col == 0;
      if (view.dtype == stage.lane && (single || block.col == size)) continue;

      char* spare = scratch(Scratch::staging, kMaxOperands * kTileBytes) + i * kTileBytes;
      const Block given =
          std::exchange(block, {spare, single ? 0 : cols * size, single ? 0 : size});
      if (i == 0) {
        unstaged_out = given;
      } else if (single) {
        loops().to_lanes[stage.lane][view.dtype](1, 1, block, given);
      } else {
        done = stage.is_copy;
        loops().to_lanes[stage.lane][view.dtype](rows, cols, done ? blocks[0] : block, given);
      }
    }
    auto gapless = [&](const Block& b) { return b.row == cols * b.col; };
    const bool one_row = std::all_of(blocks, blocks + stage.count, gapless);
    if (!done) stage.loop(one_row ? 1 : rows, one_row ? rows * cols : cols, blocks);
    if (unstaged_out.data)
      loops().from_lanes[stage.lane][views_[stage.first].dtype](rows, cols, unstaged_out,
                                                                blocks[0]);
  }
}

std::optional<Chain::Descent> Chain::as_descent(Bases bases, Dtype dtype) const {
  static const MapOp& descend = find_map_op("descend");
  if (stages_.size() != 1 || stages_[0].loop != descend.loops[dtype]) return {};
  const View &out = views_[0], &x = views_[1], &slope = views_[2], &rate = views_[3];
  const bool in_place = out.kind == View::memory && x.kind == View::memory && x.dtype == dtype &&
                        out.data(bases) == x.data(bases) &&
                        std::equal(x.strides, x.strides + 2, out.strides);
  if (!in_place || out.strides[1] != size_of(dtype) || slope.kind != View::tile ||
      slope.slot != 0 || rate.kind != View::memory || rate.dtype != f64 || rate.strides[0] ||
      rate.strides[1])
    return {};
  return Descent{{out.data(bases), out.strides[0], out.strides[1]},
                 *reinterpret_cast<double*>(rate.data(bases))};
}

void Chain::prefetch_tile(Bases bases, Index row, Index rows, Index col, Index cols) const {
  for (const Stage& stage : stages_) {
    const View& view = views_[stage.first];
    if (view.kind != View::memory || view.strides[1] != size_of(view.dtype)) continue;
    const char* start = view.data(bases) + row * view.strides[0] + col * view.strides[1];
    for (Index r = 0; r < rows; ++r, start += view.strides[0])
      for (Index at = 0; at < cols * view.strides[1]; at += 64) __builtin_prefetch(start + at, 1);
  }
}

void Chain::run(Bases bases) const {
  const Index size = axes().size();
  if (size == 0) return;
  const Index rows = axes().shape[axes().ndim - 2], cols = axes().shape[axes().ndim - 1];
  if (size == rows * cols && rows <= tile_rows_ && cols <= tile_cols_)
    return run_tile(bases, 0, 0, rows, 0, cols);
  const Index down = ceil_div(rows, tile_rows_), across = ceil_div(cols, tile_cols_);
  const Index tiles = size / (rows * cols) * down * across;
  parallel_range(tiles, threads_for(work(), kGrain), [&](Index first, Index end) {
    for (Index t = first; t < end; ++t) {
      const Index row = t / across % down * tile_rows_, col = t % across * tile_cols_;
      run_tile(bases, t / across / down, row, std::min(tile_rows_, rows - row), col,
               std::min(tile_cols_, cols - col));
    }
  });
}

Step plan_map(Chain chain) {
  require(!chain.empty(), "map: the chain is empty");
  chain.simplify();
  const double work = chain.work();
  return {[chain = std::move(chain)](Bases bases) { chain.run(bases); }, work};
}

}  // namespace needle
