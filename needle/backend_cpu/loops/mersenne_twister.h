// The words of MT19937 (Matsumoto and Nishimura, 1998), and the Box-Muller transform.
#pragma once

#include <numbers>

#include "math.h"

namespace needle {
namespace {

void twist(Word* key) {
  constexpr Index n = TwisterState::kWords, m = 397;
  auto update = [&](Index i, Index next, Index far) {
    const Word y = (key[i] & 0x80000000u) | (key[next] & 0x7fffffffu);
    key[i] = key[far] ^ (y >> 1) ^ (-(y & 1) & 0x9908b0dfu);
  };
  // Three parts, so that no index wraps round and the compiler can use vectors.
  for (Index i = 0; i < n - m; ++i) update(i, i + 1, i + m);
  for (Index i = n - m; i < n - 1; ++i) update(i, i + 1, i + m - n);
  update(n - 1, 0, m - 1);
}

NEEDLE_INLINE Word tempered(Word y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680u;
  y ^= (y << 15) & 0xefc60000u;
  return y ^ (y >> 18);
}

void next_words(Word* to, Index count, TwisterState& state) {
  while (count > 0) {
    if (state.position >= state.kWords) twist(state.key), state.position = 0;
    const Word* from = state.key + state.position;
    const Index run = std::min(count, state.kWords - state.position);
    for (Index i = 0; i < run; ++i) to[i] = tempered(from[i]);
    state.position += run, to += run, count -= run;
  }
}

template <class T>
void box_muller(Index count, void* first, void* second) {
  using V = Vec<T>;
  T *u = static_cast<T*>(first), *v = static_cast<T*>(second);
  for (Index i = 0; i < count; i += kLanes<T>) {
    const Index n = std::min(kLanes<T>, count - i);
    const V radius = sqrt(-2 * log(1 - load_first<V>(u + i, n)));
    const V angle = T(2 * std::numbers::pi) * load_first<V>(v + i, n);
    store_first(u + i, radius * trig<Trig::cos>(angle), n);
    store_first(v + i, radius * trig<Trig::sin>(angle), n);
  }
}

}  // namespace
}  // namespace needle
