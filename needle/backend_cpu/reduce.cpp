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
  constexpr std::string_view names[kReductions] = {"sum", "max", "min", "argmax", "norm"};
  const auto found = std::find(names, names + kReductions, name);
  require(found != names + kReductions, "reduce: no such op");
  return Reduction(found - names);
}

struct Reduce {
  View out, a;
  Reduction kind;
  bool in_loop;   // if so, these are a few rows of many, and must be added up as the many would be
  Axes reduced;   // of a
  Axes from, to;  // the kept axes of a and of out; at least two, since the loop takes a block

  void sort_axes() {
    int order[kMaxAxes];
    std::iota(order, order + a.ndim, 0);
    if (kind != argmax)  // whose result counts positions in the order given
      std::sort(order, order + a.ndim, [&](int i, int j) {
        return std::pair(-std::abs(a.strides[i]), i) < std::pair(-std::abs(a.strides[j]), j);
      });
    for (int i = 0; i < a.ndim; ++i) {
      const int axis = order[i], last = to.ndim - 1;
      const Index n = a.shape[axis];
      require(out.shape[axis] == n || out.shape[axis] == 1, "reduce: the shapes do not fit");
      if (out.shape[axis] == 1) {
        reduced.push(n, a.strides[axis]);
        continue;
      }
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
    for (Axes* axes : {&from, &to}) {
      if (axes->ndim == 0) *axes = Axes({1, 1}, {0, 0});
      if (axes->ndim == 1) *axes = Axes({1, axes->shape[0]}, {0, axes->strides[0]});
    }
  }

  // Threads share out the results.
  void run_in_blocks(Bases bases, ReduceOp op, ConvertLoop write, Index threads) const {
    const int outer = to.ndim - 2;
    const Index rows = to.shape[outer], cols = to.shape[outer + 1], all_rows = to.size() / cols;
    const Index share = ceil_div(ceil_div(cols, ceil_div(threads, all_rows)), 16) * 16;
    const Index width = std::min({kBatch, cols, share}), size = size_of(op.result);
    const Index height = std::min(kBatch / width, ceil_div(all_rows, threads));
    const Index down = ceil_div(rows, height), across = ceil_div(cols, width);
    parallel_range(all_rows / rows * down * across, threads, [&](Index first, Index last) {
      alignas(64) char results[(kBatch + 16) * 8];
      for (Index t = first; t < last; ++t) {
        stop_if_canceled();
        const Index row = t / across % down * height, col = t % across * width;
        const Index m = std::min(height, rows - row), n = std::min(width, cols - col);
        auto block = [&](char* data, const Axes& axes) {
          const Index* strides = axes.strides + outer;
          data += axes.offset_of(t / across / down, outer) + row * strides[0] + col * strides[1];
          return Block{data, strides[0], strides[1]};
        };
        op.loop(results, m, n, block(a.data(bases), from), reduced);
        write(m, n, block(out.data(bases), to), {results, n * size, size});
      }
    });
  }

  // With one short row of results, threads share out the values, and their parts are combined.
  void run_in_slices(Bases bases, ReduceOp op, ConvertLoop write, Index threads) const {
    const Index cols = to.size(), size = size_of(op.result), row = ceil_div(cols, 16) * 16 * size;
    char* parts = scratch(Scratch::partial_sums, (kSlices + 1) * row);
    parallel_range(kSlices, threads, [&](Index first, Index last) {
      for (Index i = first; i < last; ++i) {
        stop_if_canceled();
        const Index start = reduced.shape[0] * i / kSlices;
        Axes slice = reduced;
        slice.shape[0] = reduced.shape[0] * (i + 1) / kSlices - start;
        const Block values{a.data(bases) + start * slice.strides[0], 0, from.strides[1]};
        op.loop(parts + i * row, 1, cols, values, slice);
      }
    });
    char* results = parts + kSlices * row;
    loops().reductions[op.result][kind].loop(results, 1, cols, {parts, 0, size},
                                             Axes({kSlices}, {row}));
    write(1, cols, {out.data(bases), 0, to.strides[1]}, {results, 0, size});
  }

  void operator()(Bases bases) const {
    const Index results = to.size(), values = a.size();
    if (results == 0) return;
    if (a.dtype == u64) require_fit_in_int64(a.data(bases), a.merged(0, a.ndim));
    const ReduceOp op = loops().reductions[a.dtype][kind];
    const ConvertLoop write = loops().from_lanes[op.result][out.dtype];
    const bool side_by_side = std::abs(from.strides[1]) <= std::abs(reduced.strides[0]);
    const bool one_short_row =
        to.ndim == 2 && to.shape[0] == 1 && results <= kBatch && side_by_side;
    if (kind != argmax && !in_loop && one_short_row && reduced.shape[0] >= 4 * kSlices &&
        values >= 4 * kGrain)
      return run_in_slices(bases, op, write, threads_for(values, kGrain));
    run_in_blocks(bases, op, write, threads_for(values, kGrain));
  }
};

// Several rows advance together, which hides the latency of each one's running result.
template <class T, bool kMultiplies>
void scan(const View& out, const View& a, Bases bases) {
  constexpr Index kRows = 8;
  const int last = a.ndim - 1;
  const Index length = a.shape[last], rows = a.size() / length;
  parallel_range(ceil_div(rows, kRows), threads_for(a.size(), kGrain), [&](Index first, Index end) {
    for (Index row = first * kRows; row < std::min(rows, end * kRows); row += kRows) {
      const Index count = std::min(kRows, rows - row);
      const Index from_step = a.strides[last], to_step = out.strides[last];
      char *from[kRows], *to[kRows];
      double running[kRows];
      for (Index r = 0; r < count; ++r) {
        from[r] = a.data(bases) + a.offset_of(row + r, last);
        to[r] = out.data(bases) + out.offset_of(row + r, last);
        running[r] = kMultiplies ? 1 : -0.0;
      }
      auto run = [&](auto rows) {
        for (Index i = 0; i < length; ++i)
          for (Index r = 0; r < rows; ++r) {
            const T x = *reinterpret_cast<const T*>(from[r] + i * from_step);
            running[r] = kMultiplies ? running[r] * x : running[r] + x;
            *reinterpret_cast<T*>(to[r] + i * to_step) = running[r];
          }
      };
      count == kRows ? run(std::integral_constant<Index, kRows>{}) : run(count);
    }
  });
}

Step plan_scan(bool multiplies, const View& out, const View& a) {
  require(a.ndim > 0 && out.same_shape(a) && is_float(a.dtype) && out.dtype == a.dtype,
          "reduce: a scan needs floats of one shape and dtype");
  const auto loop = a.dtype == f32 ? (multiplies ? scan<float, true> : scan<float, false>)
                                   : (multiplies ? scan<double, true> : scan<double, false>);
  return {[=](Bases bases) { a.size() ? loop(out, a, bases) : void(); }, double(a.size())};
}

}  // namespace

Step plan_reduce(std::string_view op, const View& out, const View& a, bool in_loop) {
  if (op == "cumsum" || op == "cumprod") return plan_scan(op == "cumprod", out, a);
  require(out.ndim == a.ndim, "reduce: the output must keep every axis");
  Reduce plan;
  plan.out = out, plan.a = a, plan.kind = find_reduction(op), plan.in_loop = in_loop;
  require(plan.kind != norm || is_float(a.dtype), "reduce: norm needs floating-point values");
  plan.sort_axes();
  require(plan.kind != argmax || plan.reduced.size() <= INT32_MAX,
          "argmax: at most 2^31 - 1 values");
  return {plan, double(a.size())};
}

}  // namespace needle
