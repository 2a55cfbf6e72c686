// Multiply-adds on registers alone, at the widest vectors that this CPU has.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * kLanes)));

extern "C" float burn(double flop, float x) {
  constexpr int kChains = 12;
  Vector sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = Vector{} + float(i);
  for (long n = flop / (2 * kLanes * kChains); n > 0; --n) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * x + x;
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += sums[0][i];
  return total;
}
