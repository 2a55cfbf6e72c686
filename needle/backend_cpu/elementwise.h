// Elementwise ops over one shape, run a tile at a time so that intermediates stay in cache.
// An eager op runs alone; jit fuses several, or makes them the epilogue of a matrix product.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "loops.h"

namespace needle {

constexpr Index kTileElements = 2048;
constexpr int kMaxTiles = 8;

const MapOp& find_map_op(std::string_view name);

// One elementwise op: views[0] = op(views[1], ...).
struct Map {
  int count = 0;
  MapLoop loop;
  Dtype lane;
  int cost;
  bool is_copy;
  bool checks_uint64;  // whether an input of 2^63 or more could give a wrong result
  View views[kMaxOperands];

  // Checks the operands, broadcasts them to the output's shape, and chooses the loop.
  void plan(std::string_view op);

  std::span<View> operands() { return {views, views + count}; }
  const View& out() const { return views[0]; }
};

// One or more maps whose outputs have the same shape.
using FusedMaps = std::span<const Map>;

inline double work_of(FusedMaps maps) {
  double cost = 0;
  for (const Map& map : maps) cost += map.cost;
  return maps[0].out().size() * cost;
}

// Joins neighboring sums and products into one pass, where only the second reads the first's tile.
void chain_arithmetic(std::vector<Map>& maps);

struct Tiling {
  Index rows, cols;
};

// Sorts and merges axes so that rows are as long as the layouts allow, and sizes the tiles.
Tiling plan_tiles(std::span<Map> maps);

void run_elementwise(FusedMaps maps, Tiling tiling, Bases bases);

// Runs part of the last two axes, at flat position `outer` of the others.
void run_tile(FusedMaps maps, Bases bases, Index outer, Index row, Index rows, Index col,
              Index cols);

// The calling thread's scratch tile `slot`, as rows of `cols` elements.
Block scratch_tile(int slot, Index cols, Dtype dtype);

}  // namespace needle
