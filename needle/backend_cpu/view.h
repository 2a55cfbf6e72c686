// How a kernel sees an array: where it starts, its dtype, its shape and its strides.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

namespace needle {

using Index = std::int64_t;
constexpr int kMaxAxes = 16;

// Arithmetic runs in the first four, the lane types. The others are converted on the way.
enum Dtype : std::uint8_t { f32, f64, i64, boolean, u8, i8, u16, i16, u32, i32, u64 };
constexpr int kLaneTypes = 4, kDtypes = 11;

constexpr Index size_of(Dtype dtype) {
  constexpr Index sizes[kDtypes] = {4, 8, 8, 1, 1, 1, 2, 2, 4, 4, 8};
  return sizes[dtype];
}
constexpr bool is_float(Dtype dtype) { return dtype <= f64; }
constexpr bool is_signed_integer(Dtype dtype) {
  return dtype == i64 || dtype == i32 || dtype == i16 || dtype == i8;
}
constexpr Index ceil_div(Index a, Index b) { return a <= b ? a > 0 : (a + b - 1) / b; }

constexpr Index kLine = 64;  // bytes in a cache line

// The bytes from one packed row to the next: an odd number of lines, which spreads the rows over
// the sets of the cache.
constexpr Index packed_stride(Index bytes) { return (ceil_div(bytes, kLine) | 1) * kLine; }

// The address of each of a program's buffers. An eager call has one buffer, at address 0.
using Bases = const std::intptr_t*;

// A kernel call, checked and planned. It may run many times, from any thread.
struct Step {
  std::function<void(Bases)> run;
  double work;  // roughly, in elements visited
};

// A shape with strides, which are in bytes here and everywhere else.
struct Axes {
  int ndim = 0;
  Index strides[kMaxAxes], shape[kMaxAxes];

  Axes() {}
  Axes(std::initializer_list<Index> sizes, std::initializer_list<Index> steps)
      : ndim(sizes.size()) {
    std::copy(sizes.begin(), sizes.end(), shape);
    std::copy(steps.begin(), steps.end(), strides);
  }

  // Only the axes in use are copied: all sixteen would cost more than a small kernel's arithmetic.
  Axes(const Axes& other) { *this = other; }
  Axes& operator=(const Axes& other) {
    ndim = other.ndim;
    for (int i = 0; i < ndim; ++i) shape[i] = other.shape[i], strides[i] = other.strides[i];
    return *this;
  }

  Index size() const {
    Index n = 1;
    for (int i = 0; i < ndim; ++i) n *= shape[i];
    return n;
  }

  bool same_shape(const Axes& other) const {
    return std::equal(shape, shape + ndim, other.shape, other.shape + other.ndim);
  }

  // Adds an inner axis, merged into the last one if that visits the same bytes in the same order.
  void push(Index n, Index stride) {
    if (n == 1) return;
    if (ndim > 0 && strides[ndim - 1] == n * stride) {
      shape[ndim - 1] *= n;
    } else {
      shape[ndim++] = n;
    }
    strides[ndim - 1] = stride;
  }

  Axes merged(int first, int last) const {
    Axes result;
    for (int i = first; i < last; ++i) result.push(shape[i], strides[i]);
    if (result.ndim == 0) result.shape[0] = 1, result.strides[0] = 0, result.ndim = 1;
    return result;
  }

  // The byte offset of element `flat`, counted in row-major order over the first `axes` axes.
  Index offset_of(Index flat, int axes) const {
    Index offset = 0;
    for (int i = axes - 1; i > 0; --i) {
      offset += flat % shape[i] * strides[i];
      flat /= shape[i];
    }
    return axes > 0 ? offset + flat * strides[0] : 0;
  }
};

union Scalar {
  float f32;
  double f64;
  Index i64;
};

struct Place {
  enum Kind : std::uint8_t {
    memory,  // `offset` bytes into buffer `slot`
    scalar,  // a Python number, held in `value`
    tile,    // an intermediate of fused maps, which exists only in scratch tile `slot`
  };
  Kind kind = memory;
  Dtype dtype = f32;
  int slot = 0;
  Index offset = 0;
  Scalar value{};

  char* data(Bases bases) const { return reinterpret_cast<char*>(bases[slot] + offset); }
};

// In this order, all that a tile of a matrix needs to know lies within a few dozen bytes.
struct View : Place, Axes {};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Integer arithmetic runs in int64, which would take these uint64 values for negative.
inline void require_fit_in_int64(const char* data, const Axes& axes) {
  const int inner = axes.ndim - 1;
  const Index cols = axes.shape[inner], rows = cols ? axes.size() / cols : 0;
  Index bits = 0;
  for (Index r = 0; r < rows; ++r) {
    const char* row = data + axes.offset_of(r, inner);
    for (Index c = 0; c < cols; ++c)
      bits |= *reinterpret_cast<const Index*>(row + c * axes.strides[inner]);
  }
  require(bits >= 0,
          "a uint64 of 2^63 or more does not fit in int64, in which this op computes; "
          "convert the tensor with .double(), or use numpy");
}

}  // namespace needle
