// The fused softmax loss, and the random numbers behind dropout.
#pragma once

#include "reduce.h"

namespace needle {
namespace {

// Takes a few rows through each stage together: their latencies overlap, and they share one log.
template <class T>
void softmax_loss(Index rows, Index classes, Block losses, Block slopes, Block logits,
                  const Index* labels) {
  using V = Vec<T>;
  constexpr Index lanes = kLanes<T>;
  for (Index first = 0; first < rows; first += lanes) {
    const Index count = std::min(lanes, rows - first);
    auto chunk = [&](Index r, Index c) {
      return load_strided<V>(logits.data + (first + r) * logits.row + c * logits.col, logits.col,
                             std::min(lanes, classes - c), kLowest<T>);
    };
    T tops[lanes], totals[lanes] = {}, margins[lanes] = {};
    for (Index r = 0; r < count; ++r) {
      V top = chunk(r, 0);
      for (Index c = lanes; c < classes; c += lanes) top = maximum(top, chunk(r, c));
      // A NaN that this drops still reaches the total.
      tops[r] = across_lanes(top, [](V a, V b) { return a > b ? a : b; })[0];
    }
    for (Index r = 0; r < count; ++r) {
      char* row = slopes.data + (first + r) * slopes.row;
      V total{};
      for (Index c = 0; c < classes; c += lanes) {
        const V weights = exp(chunk(r, c) - tops[r]);
        store_first(row + c * kSize<T>, weights, std::min(lanes, classes - c));
        total += weights;
      }
      totals[r] = sum_lanes(total);
      margins[r] = tops[r] -
                   load<T>(logits.data + (first + r) * logits.row + labels[first + r] * logits.col);
    }
    for (Index r = 0; r < count; ++r) {
      char* row = slopes.data + (first + r) * slopes.row;
      for (Index c = 0; c < classes; c += lanes) {
        const Index n = std::min(lanes, classes - c), label = labels[first + r] - c;
        const V chances = load_first<V>(row + c * kSize<T>, n) / totals[r];
        const auto is_label = lanes_below<V>(label + 1) ^ lanes_below<V>(label);
        store_first(row + c * kSize<T>, is_label ? chances - 1 : chances, n);
      }
    }
    store_first(losses.data + first * kSize<T>, log(load<V>(totals)) + load<V>(margins), count);
  }
}

NEEDLE_INLINE std::uint32_t scramble(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Element i depends on i and the key alone, so threads and backends agree.
template <class T>
void uniform(char* to, Index first, Index last, std::uint64_t key) {
  const std::uint32_t low = key, high = key >> 32;
  for (Index i = first; i < last; ++i) {
    const std::int32_t bits = scramble(scramble(std::uint32_t(i) + low) ^ high) >> 8;
    reinterpret_cast<T*>(to)[i] = T(bits) * T(0x1p-24);
  }
}

}  // namespace
}  // namespace needle
