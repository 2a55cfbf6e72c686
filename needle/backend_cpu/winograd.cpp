#include "winograd.h"

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

constexpr Index kSize = sizeof(float), kTerms = 16;

// The channels must repay transforming the images, and the tiles transforming the taps.
constexpr Index kMinChannels = 16, kMinTiles = 32, kMaxChannelsPerTile = 4;
constexpr Index kMaxChannels = 1024, kMaxWeights = 1 << 18;  // for a tap; these bound the scratch

// Tiles are taken a strip at a time, whose terms stay in cache between the transforms.
constexpr Index kShortStrip = 24, kStrip = 48, kGradientStrip = 64;
constexpr Index kMaxChannelsInShortStrip = 32;
constexpr Index kGradientBlock = 64;  // inputs, and outputs, whose sums stay in cache

// 16 matrices, one for each term of a tile. The odd lines keep them out of each other's cache sets.
struct Terms {
  char* data;
  Index row, matrix;  // strides

  Terms(Scratch purpose, Index rows, Index cols, Index copies = 1)
      : row(packed_stride(cols * kSize)), matrix(packed_stride(rows * row)) {
    data = scratch(purpose, copies * kTerms * matrix);
  }

  Terms copy(Index i) const {
    Terms other = *this;
    other.data += i * kTerms * matrix;
    return other;
  }

  Block block(Index term) const { return {data + term * matrix, row, kSize}; }
  Squares from_row(Index first) const { return {data + first * row, 4 * matrix, matrix, row}; }
};

}  // namespace

std::optional<Winograd> Winograd::plan(const View& out, const View& a, const View& b, Index parts) {
  const int row = out.ndim - 2;
  if (out.dtype != f32 || a.ndim != row + 6 || b.strides[row + 1] != kSize) return {};
  for (const bool is_gradient : {false, true}) {
    const int pixel = row + 3 * is_gradient, tap = row + 3 * !is_gradient;
    const Index *sizes = a.shape + pixel, *strides = a.strides + pixel;
    const bool are_windows = a.shape[tap] == 3 && a.strides[tap] == strides[1] &&
                             a.shape[tap + 1] == 3 && a.strides[tap + 1] == strides[2] &&
                             a.strides[tap + 2] == kSize;
    if (!are_windows || 9 * a.shape[tap + 2] != (is_gradient ? out : b).shape[row]) continue;
    Winograd w;
    w.is_gradient = is_gradient, w.height = sizes[1], w.width = sizes[2];
    w.inputs = a.shape[tap + 2], w.outputs = out.shape[row + 1];
    w.tiles = sizes[0] * ceil_div(w.height, 2) * ceil_div(w.width, 2);
    const Index step = (is_gradient ? b : out).strides[row];
    w.image_pixels = {strides[0], strides[1], strides[2]};
    w.result_pixels = {w.height * w.width * step, w.width * step, step};
    w.tap_row = (is_gradient ? out : b).strides[row];
    const auto [fewest, most] = std::minmax(w.inputs, w.outputs);
    const bool repays = fewest >= kMinChannels &&
                        w.tiles * parts >= std::max(kMinTiles, fewest / kMaxChannelsPerTile);
    if (repays && most <= kMaxChannels && fewest * most <= kMaxWeights) return w;
  }
  return {};
}

void Winograd::operator()(char* c, char* a, char* b, Index threads) const {
  is_gradient ? differentiate(c, a, b, threads) : convolve(c, a, b, threads);
}

Squares Winograd::taps_at(char* taps, Index channel, Index column) const {
  const Index next = inputs * tap_row;
  return {taps + channel * tap_row + column * kSize, 3 * next, next, tap_row};
}

// Calls f(index, count, squares) on the tiles from `first` to `last`, where `index` counts from 0.
// If a side is odd, the tiles along it lack their last row or column.
template <class F>
void Winograd::each_row_of_tiles(Index first, Index last, char* data, Pixels pixels, F f) const {
  const Index down = ceil_div(height, 2), across = ceil_div(width, 2);
  Index image = first / across / down, y = first / across % down, x = first % across;
  for (Index tile = first; tile < last;) {
    const bool is_at_edge = 2 * x + 1 == width;
    const Index count = is_at_edge ? 1 : std::min(last - tile, width / 2 - x);
    char* corner = data + image * pixels.image + 2 * (y * pixels.down + x * pixels.across);
    f(tile - first, count,
      Squares{corner, pixels.down, pixels.across, 2 * pixels.across, 2 * y + 1 == height,
              is_at_edge});
    tile += count, x += count;
    if (x == across) x = 0, ++y;
    if (y == down) y = 0, ++image;
  }
}

void Winograd::convolve(char* results, char* images, char* taps, Index threads) const {
  const WinogradLoops& transform = loops().winograd;
  const MatmulLoops& product = loops().matmul[f32];
  const Index panel = std::min(outputs, product.panel_vectors * product.lanes);
  const Index panels = ceil_div(outputs, panel);
  auto columns = [&](Index p) { return std::min(panel, outputs - p * panel); };

  const Terms weights(Scratch::packed_b, inputs, panel, panels);
  parallel_range(panels, threads, [&](Index first, Index last) {
    for (Index p = first; p < last; ++p)
      transform.taps(inputs, columns(p), weights.copy(p).from_row(0), taps_at(taps, 0, p * panel));
  });

  const Index strip = inputs <= kMaxChannelsInShortStrip ? kShortStrip : kStrip;
  const Index strips = ceil_div(ceil_div(tiles, strip), threads) * threads, unit = 8;
  auto cut = [&](Index i) { return std::min(tiles, ceil_div(tiles, unit) * i / strips * unit); };
  parallel_range(strips, threads, [&](Index first, Index last) {
    const Terms factors(Scratch::packed_a, strip, inputs),
        sums(Scratch::partial_sums, strip, panel);
    Index rows[kStrip], channels[kMaxChannels];
    tabulate(rows, strip, factors.row), tabulate(channels, inputs, kSize);
    for (Index i = first; i < last; ++i) {
      stop_if_canceled();
      const Index start = cut(i), end = cut(i + 1);
      each_row_of_tiles(start, end, images, image_pixels, [&](Index at, Index n, Squares tiles) {
        transform.inputs(n, inputs, factors.from_row(at), tiles);
      });
      for (Index p = 0; p < panels; ++p) {
        for (Index term = 0; term < kTerms; ++term)
          product.multiply({end - start,
                            columns(p),
                            inputs,
                            factors.block(term).data,
                            rows,
                            channels,
                            weights.copy(p).block(term),
                            {},
                            sums.block(term)});
        each_row_of_tiles(start, end, results + p * panel * kSize, result_pixels,
                          [&](Index at, Index n, Squares tiles) {
                            transform.outputs(n, columns(p), tiles, sums.from_row(at));
                          });
      }
    }
  });
}

// Threads share out blocks of the weights, so each sum takes the tiles in one order.
void Winograd::differentiate(char* taps, char* images, char* results, Index threads) const {
  const WinogradLoops& transform = loops().winograd;
  const MatmulLoops& product = loops().matmul[f32];
  const Index panel = product.panel_vectors * product.lanes;
  const Index across = ceil_div(outputs, kGradientBlock);
  Index block = kGradientBlock;
  while (block > kMinChannels && ceil_div(inputs, block) * across < threads) block /= 2;

  parallel_range(ceil_div(inputs, block) * across, threads, [&](Index first, Index last) {
    for (Index task = first; task < last; ++task) {
      const Index input = task / across * block, output = task % across * kGradientBlock;
      const Index m = std::min(block, inputs - input),
                  n = std::min(kGradientBlock, outputs - output);
      const Terms left(Scratch::packed_a, kGradientStrip, m),
          right(Scratch::packed_b, kGradientStrip, n);
      const Terms sums(Scratch::partial_sums, m, n);
      Index channels[kGradientBlock], rows[kGradientStrip];
      tabulate(channels, m, kSize), tabulate(rows, kGradientStrip, left.row);
      for (Index start = 0; start < tiles; start += kGradientStrip) {
        stop_if_canceled();
        const Index end = std::min(tiles, start + kGradientStrip);
        each_row_of_tiles(start, end, images + input * kSize, image_pixels,
                          [&](Index at, Index count, Squares tiles) {
                            transform.inputs(count, m, left.from_row(at), tiles);
                          });
        each_row_of_tiles(start, end, results + output * kSize, result_pixels,
                          [&](Index at, Index count, Squares tiles) {
                            transform.output_gradients(count, n, right.from_row(at), tiles);
                          });
        for (Index term = 0; term < kTerms; ++term)
          for (Index col = 0; col < n; col += panel) {
            Block b = right.block(term), c = sums.block(term);
            b.data += col * kSize, c.data += col * kSize;
            product.multiply({m, std::min(panel, n - col), end - start, left.block(term).data,
                              channels, rows, b, start ? c : Block{}, c});
          }
      }
      transform.tap_gradients(m, n, taps_at(taps, input, output), sums.from_row(0));
    }
  });
}

}  // namespace needle
