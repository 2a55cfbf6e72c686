// The fused softmax loss, and the random numbers behind dropout.
#pragma once

#include "map.h"
#include "matmul.h"
#include "reduce.h"

namespace needle {
namespace {

// A long row fills the vectors by itself. It is copied to `grads`, and worked on there.
template <class T>
void softmax_loss_of_row(Index classes, T* loss, T* grads, Block logits, Index label) {
  using V = Vec<T>;
  constexpr Index lanes = kLanes<T>;
  const Index whole = classes - classes % lanes, tail = classes - whole;
  auto read = [&](Index c, Index count) {
    return load_strided<V>(logits.data + c * logits.col, logits.col, count, kLowest<T>);
  };
  V last = read(whole, tail);
  Extreme<T, true> largest{last};
  for (Index c = 0; c < whole; c += lanes) {
    const V x = logits.col == kSize<T> ? load<V>(logits.data + c * kSize<T>) : read(c, lanes);
    largest.add(x), store(grads + c, x);
  }
  const V top = splat<V>(largest.combined());
  Sum<T> sum;
  sum.add(last = exp(last - top));
  for (Index c = 0; c < whole; c += lanes) {
    const V weights = exp(load<V>(grads + c) - top);
    sum.add(weights), store(grads + c, weights);
  }
  const V total = splat<V>(sum.combined());
  *loss = log(total)[0] + (top[0] - load<T>(logits.data + label * logits.col));
  for (Index c = 0; c < whole; c += lanes) store(grads + c, load<V>(grads + c) / total);
  store_first(grads + whole, last / total, tail);
  grads[label] -= 1;
}

constexpr Index kMinVectorsInLongRow = 4;

// Short rows are transposed, a vector's worth at a time, so that each has a lane to itself.
template <class T>
void softmax_loss(Index rows, Index classes, Block losses, Block grads, Block logits,
                  const Index* labels) {
  using V = Vec<T>;
  constexpr Index lanes = kLanes<T>;
  if (classes >= kMinVectorsInLongRow * lanes) {
    for (Index r = 0; r < rows; ++r, logits.data += logits.row)
      softmax_loss_of_row(classes, reinterpret_cast<T*>(losses.data) + r,
                          reinterpret_cast<T*>(grads.data + r * grads.row), logits, labels[r]);
    return;
  }
  V columns[kMinVectorsInLongRow * lanes];
  char* const scratch = reinterpret_cast<char*>(columns);
  for (Index first = 0; first < rows; first += lanes) {
    const Index count = std::min(lanes, rows - first);
    pack<T>(classes, count, {scratch, kVectorBytes, 0},
            {logits.data + first * logits.row, logits.col, logits.row});
    Bits<V> label{};
    for (Index r = 0; r < count; ++r) label[r] = labels[first + r];

    V top = columns[0], chosen{};
    for (Index c = 1; c < classes; ++c) top = maximum(top, columns[c]);
    Sum<T> sum;
    for (Index c = 0; c < classes; ++c) {
      chosen = label == Lane<Bits<V>>(c) ? columns[c] : chosen;
      sum.add(columns[c] = exp(columns[c] - top));
    }
    Vec<double, lanes> wide;
    sum.write(reinterpret_cast<double*>(&wide));
    const V total = __builtin_convertvector(wide, V);
    store_first(losses.data + first * kSize<T>, log(total) + (top - chosen), count);

    for (Index c = 0; c < classes; ++c)
      columns[c] = columns[c] / total - one_if<V>(label == Lane<Bits<V>>(c));
    pack<T>(count, classes, {grads.data + first * grads.row, grads.row, 0},
            {scratch, kSize<T>, kVectorBytes});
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
