// Reductions. How a sum is split up depends on the shapes alone, and not on the number of threads.
#include <cstdlib>
#include <numeric>

#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

constexpr Index kBatch = 1024;  // results to a call of the loop
constexpr Index kSlices = 16;
constexpr double kGrain = 32768;

Reduction find_reduction(std::string_view name) {
  constexpr std::string_view names[kReductions] = {"sum", "max", "min", "argmax"};
  const auto found = std::find(names, names + kReductions, name);
  require(found != names + kReductions, "reduce: no such op");
  return Reduction(found - names);
}

}  // namespace

Step plan_reduce(std::string_view name, const View& out, const View& a) {
  const Reduction kind = find_reduction(name);
  require(a.dtype < kLaneTypes, "reduce: the input must be float32, float64 or int64");
  require(out.ndim == a.ndim, "reduce: the output must keep every axis");
  int order[kMaxAxes];
  std::iota(order, order + a.ndim, 0);
  if (kind != argmax)  // whose result counts positions in the order given
    std::sort(order, order + a.ndim, [&](int i, int j) {
      return std::pair(-std::abs(a.strides[i]), i) < std::pair(-std::abs(a.strides[j]), j);
    });

  Axes reduced, from, to;
  for (int i = 0; i < a.ndim; ++i) {
    const int axis = order[i];
    const Index n = a.shape[axis];
    require(out.shape[axis] == n || out.shape[axis] == 1, "reduce: the shapes do not fit");
    if (out.shape[axis] == 1) {
      reduced.push(n, a.strides[axis]);
      continue;
    }
    const int last = to.ndim - 1;
    if (last >= 0 && from.strides[last] == n * a.strides[axis] &&
        to.strides[last] == n * out.strides[axis]) {
      from.shape[last] = to.shape[last] *= n;
    } else {
      from.shape[from.ndim++] = to.shape[to.ndim++] = n;
    }
    from.strides[to.ndim - 1] = a.strides[axis];
    to.strides[to.ndim - 1] = out.strides[axis];
  }
  reduced = reduced.merged(0, reduced.ndim);
  for (Axes* axes : {&from, &to})
    for (; axes->ndim < 2; ++axes->ndim) {  // the loop takes a block: add outer axes of length 1
      if (axes->ndim) axes->shape[1] = axes->shape[0], axes->strides[1] = axes->strides[0];
      axes->shape[0] = 1, axes->strides[0] = 0;
    }
  require(kind != argmax || reduced.size() <= INT32_MAX, "argmax: at most 2^31 - 1 values");

  const ReduceOp op = loops().reductions[a.dtype][kind];
  const ConvertLoop write = loops().from_lanes[op.result][out.dtype];
  const double work = a.size();
  if (kind != argmax && to.size() == to.shape[1] && to.size() <= kBatch && to.ndim == 2 &&
      reduced.shape[0] >= 4 * kSlices && work >= 4 * kGrain) {
    const ReduceOp combine = loops().reductions[op.result][kind];
    auto run = [=](Bases bases) {
      const Index cols = to.size(), size = size_of(op.result), row = ceil_div(cols, 16) * 16 * size;
      char* partial = scratch(Scratch::partial_sums, (kSlices + 1) * row);
      parallel_range(kSlices, threads_for(work, kGrain), [&](Index first, Index last) {
        for (Index i = first; i < last; ++i) {
          const Index start = reduced.shape[0] * i / kSlices;
          Axes slice = reduced;
          slice.shape[0] = reduced.shape[0] * (i + 1) / kSlices - start;
          op.loop(partial + i * row, 1, cols,
                  {a.data(bases) + start * slice.strides[0], 0, from.strides[1]}, slice);
        }
      });
      char* results = partial + kSlices * row;
      combine.loop(results, 1, cols, {partial, 0, size}, Axes{1, {kSlices}, {row}});
      write(1, cols, {out.data(bases), 0, to.strides[1]}, {results, 0, size});
    };
    return {run, work};
  }
  auto run = [=](Bases bases) {
    if (to.size() == 0) return;
    const int outer = to.ndim - 2;
    const Index rows = to.shape[outer], cols = to.shape[outer + 1], all_rows = to.size() / cols;
    const Index threads = threads_for(work, kGrain);
    const Index width =
        std::min({kBatch, cols, ceil_div(ceil_div(cols, ceil_div(threads, all_rows)), 16) * 16});
    const Index height = std::min(kBatch / width, ceil_div(all_rows, threads));
    const Index down = ceil_div(rows, height), across = ceil_div(cols, width);
    parallel_range(all_rows / rows * down * across, threads, [&](Index first, Index last) {
      alignas(64) char results[(kBatch + 16) * 8];
      for (Index t = first; t < last; ++t) {
        const Index row = t / across % down * height, col = t % across * width;
        const Index m = std::min(height, rows - row), n = std::min(width, cols - col);
        auto block = [&](char* data, const Axes& axes) {
          const Index *strides = axes.strides + outer,
                      start = axes.offset_of(t / across / down, outer);
          return Block{data + start + row * strides[0] + col * strides[1], strides[0], strides[1]};
        };
        op.loop(results, m, n, block(a.data(bases), from), reduced);
        write(m, n, block(out.data(bases), to),
              {results, n * size_of(op.result), size_of(op.result)});
      }
    });
  };
  return {run, work};
}

}  // namespace needle
