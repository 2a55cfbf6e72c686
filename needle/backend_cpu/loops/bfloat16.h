// Products of floats that are rounded to bfloat16, by AVX-512 BF16.
//
// Its two instructions are written in assembly, so that the rest of this build runs without them.
#pragma once

#include "simd.h"

#if defined(__AVX512F__)
namespace needle {
namespace {

// Each lane of a and of b holds two values, and sum += the two products.
struct AccumulatePairs {
  NEEDLE_INLINE void operator()(Vec<float>& sum, Vec<float> a, Vec<float> b) const {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};

// All the values of `first`, and then those of `second`.
NEEDLE_INLINE Vec<std::int16_t> rounded(Vec<float> first, Vec<float> second) {
  Vec<std::int16_t> both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

inline void pack_along(Index rows, Index cols, Block to, const char* from, const Index* offsets) {
  using V = Vec<float>;
  constexpr Index lanes = kLanes<float>;
  const Index tail = cols % (2 * lanes), whole = cols - tail, low = std::min(tail, lanes);
  for (Index r = 0; r < rows; ++r, to.data += to.row) {
    const float* row = reinterpret_cast<const float*>(from + offsets[r]);
    for (Index c = 0; c < whole; c += 2 * lanes)
      store(to.data + 2 * c, rounded(load<V>(row + c), load<V>(row + c + lanes)));
    if (tail == 0) continue;
    const V first = load_first<V>(row + whole, low);
    const V second = load_first<V>(row + whole + low, tail - low);
    store_first(to.data + 2 * whole, V(rounded(first, second)), ceil_div(tail, 2));
  }
}

inline void pack_across(Index rows, Index cols, Block to, const char* from, const Index* offsets) {
  using V = Vec<float>;
  constexpr Index lanes = kLanes<float>;
  auto interleaved = []<std::size_t... I>(Vec<std::int16_t> x, std::index_sequence<I...>) {
    return V(shuffle<(I / 2 + I % 2 * lanes)...>(x, x));
  };
  for (Index r = 0; r < rows; r += 2, to.data += to.row) {
    const bool is_last_alone = r + 1 == rows;
    const char *first = from + offsets[r], *second = from + offsets[r + !is_last_alone];
    auto pack = [&](Index c, Index count) __attribute__((always_inline)) {
      const auto both = rounded(load_first<V>(first + 4 * c, count),
                                is_last_alone ? V{} : load_first<V>(second + 4 * c, count));
      store_first(to.data + 4 * c, interleaved(both, std::make_index_sequence<2 * lanes>{}), count);
    };
    Index c = 0;
    for (; c + lanes <= cols; c += lanes) pack(c, lanes);
    if (c < cols) pack(c, cols - c);
  }
}

}  // namespace
}  // namespace needle
#endif
