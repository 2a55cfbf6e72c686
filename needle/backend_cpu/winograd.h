// A product whose A is the 3x3 windows of images, by Winograd's F(2x2, 3x3): 16 multiplications
// for each 2x2 tile of results, in the place of 36 (Lavin and Gray, 2016).
//
// Along one axis, two results y come from four inputs d and three taps g as
//
//   m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
//   y = (m0 + m1 + m2, m1 - m2 - m3)
//
// Along both there are 4x4 such terms. Summed over the channels, each is a plain matrix product.
#pragma once

#include <optional>

#include "loops.h"

namespace needle {

class Winograd {
 public:
  // Empty unless it fits and gains. The axes of A after `batch_axes` must be (image, y, x, 3, 3,
  // channel), as in a convolution, or (3, 3, channel, image, y, x), as in its weights' gradient.
  static std::optional<Winograd> plan(const View& out, const View& a, const View& b, Index parts);

  void operator()(char* c, char* a, char* b, Index threads) const;

 private:
  struct Pixels {
    Index image, down, across;  // strides
  };

  void convolve(char* results, char* images, char* taps, Index threads) const;
  void differentiate(char* taps, char* images, char* results, Index threads) const;
  Squares taps_at(char* taps, Index channel, Index column) const;
  template <class F>
  void each_row_of_tiles(Index first, Index last, char* data, Pixels pixels, F f) const;

  bool is_gradient;
  Index height, width;  // of the results
  Index inputs, outputs, tiles;
  Pixels image_pixels, result_pixels;
  Index tap_row;  // stride
};

}  // namespace needle
