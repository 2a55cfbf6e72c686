// Reductions. Threads share out the results, never one sum, so their number changes nothing.
#include <cstdlib>
#include <numeric>

#include "kernels.h"
#include "threads.h"

namespace needle {
namespace {

constexpr Index kBatch = 256;  // results to a call of the loop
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
  if (to.ndim == 0) from = to = to.merged(0, 0);
  require(kind != argmax || reduced.size() <= INT32_MAX, "argmax: at most 2^31 - 1 values");

  const ReduceOp op = loops().reductions[a.dtype][kind];
  const ConvertLoop write = loops().from_lanes[op.result][out.dtype];
  const double work = a.size();
  auto run = [=](Bases bases) {
    if (to.size() == 0) return;
    const int inner = to.ndim - 1;
    const Index cols = to.shape[inner], rows = to.size() / cols,
                threads = threads_for(work, kGrain);
    const Index share = ceil_div(ceil_div(cols, ceil_div(threads, rows)), 16) * 16;
    const Index batch = std::min(kBatch, share), across = ceil_div(cols, batch);
    parallel_range(rows * across, threads, [&](Index first, Index last) {
      alignas(64) char results[kBatch * 8];
      for (Index t = first; t < last; ++t) {
        const Index row = t / across, col = t % across * batch, count = std::min(batch, cols - col);
        op.loop(results, a.data(bases) + from.offset_of(row, inner) + col * from.strides[inner],
                count, from.strides[inner], reduced);
        char* at = out.data(bases) + to.offset_of(row, inner) + col * to.strides[inner];
        write(1, count, {at, 0, to.strides[inner]}, {results, 0, size_of(op.result)});
      }
    });
  };
  return {run, work};
}

}  // namespace needle
