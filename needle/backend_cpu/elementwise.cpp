#include "elementwise.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <unordered_map>
#include <utility>

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

// The odd cache lines keep neighboring tiles out of each other's sets.
constexpr Index kTileBytes = kTileElements * 8 + 5 * 64;
constexpr double kGrain = 32768;
constexpr Index kSmallTile = 256;      // elements: too few to repay the cost of setting a tile up
constexpr Index kSquareTileCols = 64;  // keeps a transposed operand's lines in cache until used up

// A float output sets the type to compute in. Otherwise the inputs do, arrays before scalars.
Dtype lane_type(const MapOp& op, const View* operands, int count) {
  if (is_float(operands[0].dtype)) return operands[0].dtype;
  auto is_bool = [](const View& v) { return v.dtype == boolean; };
  if (op.loops[boolean] && std::all_of(operands, operands + count, is_bool)) return boolean;
  Dtype lane = i64;
  for (int i = 1; i < count; ++i)
    if (operands[i].kind != View::scalar && is_float(operands[i].dtype) && lane != f64)
      lane = operands[i].dtype;
  for (int i = 1; i < count; ++i)
    if (lane == i64 && is_float(operands[i].dtype)) lane = f64;
  return lane;
}

// Whether int64 lanes give this op's result on any uint64 values, as they do modulo 2^64.
bool is_exact_on_uint64(std::string_view name, std::span<const View> operands) {
  constexpr std::string_view ops[] = {"copy",     "where",    "negate", "add",
                                      "subtract", "multiply", "equal",  "not_equal"};
  auto is_signed = [](const View& v) {
    return v.kind != View::scalar && is_signed_integer(v.dtype);
  };
  return std::ranges::count(ops, name) && std::ranges::none_of(operands, is_signed);
}

Block block_of(Scalar& value) { return {reinterpret_cast<char*>(&value), 0, 0}; }

Block tile_in(char* tiles, int slot, Index cols, Dtype dtype) {
  return {tiles + slot * kTileBytes, cols * size_of(dtype), size_of(dtype)};
}

// Converts one value. The commonest case by far, a Python float or a learning rate in a float32
// map, is not worth a call to a loop.
Scalar in_lane_type(Dtype lane, Dtype dtype, char* value) {
  if (lane == f32 && dtype == f64) return {.f32 = float(*reinterpret_cast<double*>(value))};
  Scalar result;
  loops().to_lanes[lane][dtype](1, 1, block_of(result), {value, 0, 0});
  return result;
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

template <class F>
void each_view(std::span<Map> maps, F f) {
  for (Map& map : maps)
    for (View& view : map.operands()) f(view);
}

template <class Predicate>
bool any_view(std::span<Map> maps, Predicate holds) {
  for (Map& map : maps)
    for (const View& view : map.operands())
      if (holds(view)) return true;
  return false;
}

// Such a map is never left half done, since running it again would not repair that.
bool updates_in_place(const Map& map) {
  return std::any_of(map.views + 1, map.views + map.count, [&out = map.out()](const View& input) {
    return input.kind == View::memory && out.kind == View::memory && input.slot == out.slot &&
           input.offset == out.offset;
  });
}

void swap_axes(std::span<Map> maps, int i, int j) {
  each_view(maps, [&](View& view) {
    std::swap(view.shape[i], view.shape[j]);
    std::swap(view.strides[i], view.strides[j]);
  });
}

// Puts the axes in the last output's order in memory, after those of length 1.
void sort_axes(std::span<Map> maps) {
  const View& out = maps.back().out();
  auto rank = [&](int axis) {
    return out.shape[axis] == 1 ? INT64_MAX : std::abs(out.strides[axis]);
  };
  for (int i = 1; i < out.ndim; ++i)
    for (int j = i; j > 0 && rank(j - 1) < rank(j); --j) swap_axes(maps, j - 1, j);
}

// Axes gather at the inner end; each one that merges leaves an axis of length 1 behind.
void merge_axes(std::span<Map> maps) {
  const View& out = maps.back().out();
  int inner = out.ndim - 1;
  for (int axis = inner - 1; axis >= 0 && out.shape[axis] != 1; --axis) {
    auto jumps = [&](const View& v) {
      return v.strides[axis] != v.strides[inner] * v.shape[inner];
    };
    if (any_view(maps, jumps)) {
      swap_axes(maps, axis, --inner);
    } else {
      each_view(maps, [&](View& v) { v.shape[inner] *= std::exchange(v.shape[axis], 1); });
    }
  }
  const int ndim = std::max(out.ndim - inner, 2), dropped = out.ndim - ndim;
  if (dropped == 0) return;
  each_view(maps, [&](View& view) {
    std::copy_n(view.shape + dropped, ndim, view.shape);
    std::copy_n(view.strides + dropped, ndim, view.strides);
    view.ndim = ndim;
  });
}

char* own_tiles() {
  thread_local char* tiles = nullptr;
  return tiles ? tiles : tiles = scratch(Scratch::tiles, kMaxTiles * kTileBytes);
}

[[gnu::noinline]] void check_uint64(Index rows, Index cols, Block block) {
  require_fit_in_int64(block.data, Axes({rows, cols}, {block.row, block.col}));
}

// An operand that the loop cannot read as it lies, for its dtype or its strides, has its bit set in
// `staged`. It is converted into a contiguous tile of the lane type first, or out of one after.
[[gnu::noinline]] void run_staged(const Map& map, unsigned staged, Index rows, Index cols,
                                  Block* blocks) {
  const Index size = size_of(map.lane);
  char* const spare = scratch(Scratch::staging, kMaxOperands * kTileBytes);
  const Block out = blocks[0];
  bool done = false;
  for (int i = 0; i < map.count; ++i) {
    if (!(staged >> i & 1)) continue;
    const Dtype dtype = map.views[i].dtype;
    const Block given = std::exchange(blocks[i], {spare + i * kTileBytes, cols * size, size});
    if (i == 0) continue;
    if (dtype == map.lane && is_float(dtype) && given.row == size) {
      loops().matmul[dtype].pack(rows, cols, blocks[i], given);  // which transposes in registers
    } else {
      done = map.is_copy;
      loops().to_lanes[map.lane][dtype](rows, cols, blocks[done ? 0 : i], given);
    }
  }
  if (!done) map.loop(rows, cols, blocks);
  if (staged & 1) loops().from_lanes[map.lane][map.out().dtype](rows, cols, out, blocks[0]);
}

std::optional<Arithmetic> arithmetic_of(const Map& map) {
  constexpr const char* names[] = {"add", "subtract", "multiply"};
  for (const Arithmetic op : {plus, minus, times})
    if (map.loop == find_map_op(names[op]).loops[f32]) return op;
  return {};
}

bool is_tile(const View& view, int slot) { return view.kind == View::tile && view.slot == slot; }

// Whether any of `maps` reads what a tile holds before them.
bool is_read(FusedMaps maps, int slot) {
  for (const Map& map : maps) {
    for (int i = 1; i < map.count; ++i)
      if (is_tile(map.views[i], slot)) return true;
    if (is_tile(map.out(), slot)) break;
  }
  return false;
}

}  // namespace

void chain_arithmetic(std::vector<Map>& maps) {
  for (std::size_t i = 0; i + 1 < maps.size(); ++i) {
    Map &first = maps[i], &second = maps[i + 1];
    const auto first_op = arithmetic_of(first), second_op = arithmetic_of(second);
    if (!first_op || !second_op || first.out().kind != View::tile || first.out().dtype != f32)
      continue;
    const int slot = first.out().slot;
    const bool is_left = is_tile(second.views[1], slot), is_right = is_tile(second.views[2], slot);
    const bool is_needed =
        !is_tile(second.out(), slot) && is_read(FusedMaps(maps).subspan(i + 2), slot);
    if (is_left == is_right || is_needed) continue;
    first.loop =
        loops().chains[*first_op][is_right && second_op == minus ? subtracted_from : *second_op];
    first.views[0] = second.out(), first.views[first.count++] = second.views[is_left ? 2 : 1];
    first.cost += second.cost;
    maps.erase(maps.begin() + i + 1);
  }
}

const MapOp& find_map_op(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string_view, const MapOp*> ops;
    for (const MapOp* op = loops().maps; op->name; ++op) ops[op->name] = op;
    return ops;
  }();
  auto found = by_name.find(name);
  if (found == by_name.end())
    throw std::invalid_argument("map: no such op: " + std::string(name) +
                                ". If you have just added it, build needle again");
  return *found->second;
}

void Map::plan(std::string_view name) {
  const MapOp& op = find_map_op(name);
  require(count == op.inputs + 1, "map: wrong number of inputs");
  lane = lane_type(op, views, count), loop = op.loops[lane], cost = op.cost,
  is_copy = name == "copy";
  require(loop, "map: this op needs floating-point values");
  checks_uint64 = false;
  for (View& input : operands().subspan(1)) {
    if (input.dtype == u64) checks_uint64 = lane == i64 && !is_exact_on_uint64(name, operands());
    broadcast(input, out());
    if (input.kind == View::scalar && input.dtype != lane) {
      input.value = in_lane_type(lane, input.dtype, block_of(input.value).data);
      input.dtype = lane;
    }
  }
  broadcast(views[0], out());
}

Tiling plan_tiles(std::span<Map> maps) {
  sort_axes(maps);
  merge_axes(maps);
  const View& out = maps.back().out();
  const int row = out.ndim - 2, col = out.ndim - 1;
  // Few and short rows make small tiles: borrow a longer axis.
  for (int axis = row - 1; axis >= 0 && out.shape[row] * out.shape[col] < kSmallTile; --axis)
    if (out.shape[axis] > out.shape[row]) swap_axes(maps, axis, row);
  // An operand with strided rows is transposed a tile at a time, from its own innermost axis.
  any_view(maps, [&](const View& v) {
    const Index size = size_of(v.dtype), *unit = std::find(v.strides, v.strides + col, size);
    const bool is_strided = std::abs(v.strides[col]) > size && unit != v.strides + col;
    if (is_strided) swap_axes(maps, unit - v.strides, row);
    return is_strided;
  });
  auto transposed = [&](const View& v) {
    return v.strides[row] != 0 && std::abs(v.strides[row]) < std::abs(v.strides[col]);
  };
  const bool square = out.shape[row] > 1 && any_view(maps, transposed);
  const Index widest =
      square ? std::max(kSquareTileCols, kTileElements / out.shape[row] / 16 * 16) : kTileElements;
  const Index cols = std::clamp<Index>(out.shape[col], 1, widest);
  return {kTileElements / cols, cols};
}

Block scratch_tile(int slot, Index cols, Dtype dtype) {
  return tile_in(own_tiles(), slot, cols, dtype);
}

// A single value of another dtype, such as a learning rate, is converted on the spot.
void run_tile(FusedMaps maps, Bases bases, Index outer, Index row, Index rows, Index col,
              Index cols) {
  char* const tiles = own_tiles();
  for (const Map& map : maps) {
    const int last = map.out().ndim - 1, count = map.count;
    Block blocks[kMaxOperands];
    Scalar singles[kMaxOperands];
    unsigned staged = 0;
    for (int i = 0; i < count; ++i) {
      const View& view = map.views[i];
      Block& block = blocks[i];
      if (view.kind == View::scalar) {
        block = block_of(const_cast<Scalar&>(view.value));
        continue;
      }
      if (view.kind == View::tile) {
        block = tile_in(tiles, view.slot, cols, view.dtype);
      } else {
        const Index down = view.strides[last - 1], along = view.strides[last];
        char* start = view.data(bases) + (outer ? view.offset_of(outer, last - 1) : 0);
        block = {start + row * down + col * along, rows == 1 ? 0 : down,
                 cols == 1 && (i == 0 || down) ? size_of(view.dtype) : along};
      }
      if (view.dtype == map.lane && (block.col == size_of(map.lane) || (i > 0 && block.col == 0)))
        continue;
      if (map.checks_uint64 && i > 0 && view.dtype == u64) [[unlikely]]
        check_uint64(rows, cols, block);
      if (i > 0 && block.row == 0 && (block.col == 0 || cols == 1)) {
        singles[i] = in_lane_type(map.lane, view.dtype, block.data);
        block = block_of(singles[i]);
      } else {
        staged |= 1 << i;
      }
    }
    staged ? run_staged(map, staged, rows, cols, blocks) : map.loop(rows, cols, blocks);
  }
}

void run_elementwise(FusedMaps maps, Tiling tiling, Bases bases) {
  const Axes& axes = maps[0].out();
  const Index size = axes.size();
  if (size == 0) return;
  const Index rows = axes.shape[axes.ndim - 2], cols = axes.shape[axes.ndim - 1];
  if (size == rows * cols && rows <= tiling.rows && cols <= tiling.cols)
    return run_tile(maps, bases, 0, 0, rows, 0, cols);
  const Index down = ceil_div(rows, tiling.rows), across = ceil_div(cols, tiling.cols);
  const Index tiles = size / (rows * cols) * down * across;
  const bool may_stop = std::none_of(maps.begin(), maps.end(), updates_in_place);
  parallel_range(tiles, threads_for(work_of(maps), kGrain), [&](Index first, Index end) {
    for (Index t = first; t < end; ++t) {
      if (may_stop) stop_if_canceled();
      const Index row = t / across % down * tiling.rows, col = t % across * tiling.cols;
      run_tile(maps, bases, t / across / down, row, std::min(tiling.rows, rows - row), col,
               std::min(tiling.cols, cols - col));
    }
  });
}

Step plan_elementwise(std::vector<Map> maps) {
  require(!maps.empty(), "map: there are no ops to fuse");
  for (const Map& map : maps)
    require(map.out().same_shape(maps[0].out()), "map: the fused ops differ in shape");
  const Tiling tiling = plan_tiles(maps);
  const double work = work_of(maps);
  return {[maps = std::move(maps), tiling](Bases bases) { run_elementwise(maps, tiling, bases); },
          work};
}

}  // namespace needle
