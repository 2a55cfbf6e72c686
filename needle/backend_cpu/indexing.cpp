// Gather and scatter. Indices choose along the leading axes of one array, `indexed`, and pair what
// they choose with the same position in another, `listed`. Vectors of indices choose whole rows.
// Indices in the shape of `listed` choose single values.
#include <cstdlib>
#include <cstring>

#include "kernels.h"
#include "threads.h"

namespace needle {
namespace {

constexpr double kGrain = 16384;
constexpr Index kChunk = 512;  // indices that are turned into offsets at a time

enum Direction { gather, put, add };

[[noreturn]] void out_of_range(Index i, Index n) {
  throw std::out_of_range("index " + std::to_string(i) + " is out of range for an axis of size " +
                          std::to_string(n));
}

// Consecutive indices along one axis, which has `n` elements that lie `stride` apart.
struct IndexRun {
  const char* data;
  Index step, n, stride;
  Index wrap;  // what a negative index is added to

  Index offset(Index j) const {
    const Index given = *reinterpret_cast<const Index*>(data + j * step);
    if (std::uint64_t(given) < std::uint64_t(n)) [[likely]]
      return given * stride;
    if (given >= 0 || given + wrap < 0) out_of_range(given, n);
    return (given + wrap) * stride;
  }
};

// Pair j is at indexed + offsets[j] + last.offset(j), and at listed + j * stride.
struct Chunk {
  Index count;
  char* indexed;
  const Index* offsets;
  IndexRun last;
  char* listed;
  Index stride;

  char* chosen(Index j) const { return indexed + offsets[j] + last.offset(j); }
  char* own(Index j) const { return listed + j * stride; }
};

using ValueLoop = void (*)(Chunk);

template <class T, Direction D>
void move_values(const Chunk chunk) {
#pragma GCC unroll 4
  for (Index j = 0; j < chunk.count; ++j) {
    T &chosen = *reinterpret_cast<T*>(chunk.chosen(j)), &own = *reinterpret_cast<T*>(chunk.own(j));
    if constexpr (D == gather) own = chosen;
    if constexpr (D == put) chosen = own;
    if constexpr (D == add) chosen += own;
  }
}

template <Direction D>
ValueLoop value_loop(Dtype dtype) {
  if (dtype == f32) return move_values<float, D>;
  if (dtype == f64) return move_values<double, D>;
  if (size_of(dtype) == 8) return move_values<std::uint64_t, D>;
  if (size_of(dtype) == 4) return move_values<std::uint32_t, D>;
  if (size_of(dtype) == 2) return move_values<std::uint16_t, D>;
  return dtype == boolean && D == add ? nullptr : move_values<std::uint8_t, D>;
}

// What is left of `view` without its leading axes, at the start of buffer `slot`.
View row_of(View view, int leading, int slot) {
  view.ndim -= leading, view.slot = slot, view.offset = 0;
  std::memmove(view.shape, view.shape + leading, view.ndim * sizeof(Index));
  std::memmove(view.strides, view.strides + leading, view.ndim * sizeof(Index));
  return view;
}

void swap_axes(View& view, int i, int j) {
  std::swap(view.shape[i], view.shape[j]);
  std::swap(view.strides[i], view.strides[j]);
}

// Whether an indexed axis is innermost in memory. It is then quicker to move single values.
bool rows_are_strided(const View& whole, int indexed_axes) {
  for (int i = 0; i < indexed_axes; ++i)
    if (whole.shape[i] > 1 && whole.strides[i] == size_of(whole.dtype)) return true;
  return false;
}

class Pairing {
 public:
  Pairing(Direction direction, const View& whole, const View& list, std::vector<View> given)
      : direction(direction), limits(whole), indexed(whole), listed(list), indices(given) {
    const int count = indices.size();
    require(count >= 1 && count <= whole.ndim && list.ndim == whole.ndim - count + 1 &&
                std::equal(list.shape + 1, list.shape + list.ndim, whole.shape + count),
            "index: the shapes do not fit");
    are_vectors = indices[0].ndim == 1, listed.ndim = are_vectors ? 1 : list.ndim;
    for (const View& index : indices)
      require((index.dtype == i64 || index.dtype == u64) && index.same_shape(listed),
              "index: indices must be 64-bit, with one for each row or for each value");
    if (listed.ndim < list.ndim && rows_are_strided(whole, count)) {
      listed.ndim = list.ndim;
      for (View& index : indices)
        for (; index.ndim < list.ndim; ++index.ndim)
          index.shape[index.ndim] = list.shape[index.ndim], index.strides[index.ndim] = 0;
    }
    plan_row(row_of(whole, count - 1 + listed.ndim, 0), row_of(list, listed.ndim, 1));
    indexed.ndim = listed.ndim;
    for (int i = 0; i < listed.ndim; ++i)
      indexed.shape[i] = list.shape[i], indexed.strides[i] = i ? whole.strides[count - 1 + i] : 0;
    arrange_axes();
  }

  double work() const { return double(listed.size()) * std::max<Index>(row.out().size(), 1); }

  void operator()(Bases bases) const {
    // A scatter that fails must have written nothing.
    if (direction != gather && listed.size() > std::min(kChunk, listed.shape[listed.ndim - 1]))
      each_chunk(bases, [](const Chunk chunk) {
#pragma GCC unroll 4
        for (Index j = 0; j < chunk.count; ++j) chunk.last.offset(j);
      });
    each_chunk(bases, [&](const Chunk& chunk) {
      if (values) return values(chunk);
      for (Index j = 0; j < chunk.count; ++j) move_row(chunk.chosen(j), chunk.own(j));
    });
  }

 private:
  void plan_row(const View& chosen, const View& own) {
    row.views[row.count++] = direction == gather ? own : chosen;
    if (direction == add) row.views[row.count++] = chosen;
    row.views[row.count++] = direction == gather ? chosen : own;
    row.plan(direction == add ? "add" : "copy");
    tiling = plan_tiles({&row, 1});
    if (chosen.dtype != own.dtype) return;
    constexpr ValueLoop (*loops[])(Dtype) = {value_loop<gather>, value_loop<put>, value_loop<add>};
    if (own.size() == 1) values = loops[direction](own.dtype);
    is_plain =
        own.dtype == row.lane && std::ranges::all_of(row.operands(), [&](const View& x) {
          return x.size() == x.shape[x.ndim - 1] && x.strides[x.ndim - 1] == size_of(x.dtype);
        });
  }

  // The axis that is innermost in memory goes last. The list's own axis goes before it, unless it
  // is that one: a scatter must follow it in order, on one thread, since an index may repeat.
  void arrange_axes() {
    const int last = listed.ndim - 1;
    auto rank = [&](int i) {
      const Index stride = std::abs(listed.strides[i] ? listed.strides[i] : indices[0].strides[i]);
      return listed.shape[i] > 1 && stride ? stride : INT64_MAX;
    };
    int inner = 0;
    for (int i = 1; i <= last; ++i) inner = rank(i) < rank(inner) ? i : inner;
    auto swap = [&](int i, int j) {
      swap_axes(indexed, i, j), swap_axes(listed, i, j);
      for (View& index : indices) swap_axes(index, i, j);
    };
    swap(inner, last);
    if (inner != 0) swap(0, last - 1);
    ordered_rows = direction != gather && inner != 0 ? listed.shape[last - 1] : 1;
    is_one_task = direction != gather && inner == 0;
  }

  // Calls f on each chunk of the last axis.
  template <class F>
  void each_chunk(Bases bases, F f) const {
    if (listed.size() == 0) return;
    const int last = listed.ndim - 1;
    const Index length = listed.shape[last], groups = listed.size() / length / ordered_rows;
    const Index in_a_chunk = ceil_div(kChunk, std::max<Index>(row.out().size(), 1));
    const Index width = is_one_task ? length : std::min(length, in_a_chunk);
    const Index across = ceil_div(length, width);
    parallel_range(groups * across, threads_for(work(), kGrain), [&](Index first, Index end) {
      Index own[kChunk], sums[kChunk];  // offsets: for the position, and with indices added
      for (Index j = 0; j < std::min(kChunk, width); ++j) own[j] = j * indexed.strides[last];
      for (Index task = first; task < end; ++task) {
        const Index left = task % across * width, right = std::min(length, left + width);
        for (Index i = 0; i < ordered_rows; ++i)
          for (Index column = left; column < right; column += kChunk) {
            auto at = [&](const View& view) {
              const Index outer = view.offset_of(task / across * ordered_rows + i, last);
              return view.data(bases) + outer + column * view.strides[last];
            };
            auto run = [&](std::size_t axis) {
              const View& index = indices[axis];
              const Index n = limits.shape[axis], wrap = are_vectors && index.dtype == i64 ? n : 0;
              return IndexRun{at(index), index.strides[last], n, limits.strides[axis], wrap};
            };
            const Index count = std::min(kChunk, right - column), *offsets = own;
            for (std::size_t axis = 0; axis + 1 < indices.size(); ++axis, offsets = sums) {
              const IndexRun earlier = run(axis);
              for (Index j = 0; j < count; ++j) sums[j] = offsets[j] + earlier.offset(j);
            }
            f({count, at(indexed), offsets, run(indices.size() - 1), at(listed),
               listed.strides[last]});
          }
      }
    });
  }

  void move_row(char* chosen, char* own) const {
    if (!is_plain) {
      const std::intptr_t rows[] = {std::intptr_t(chosen), std::intptr_t(own)};
      return run_elementwise({&row, 1}, tiling, rows);
    }
    const Index size = size_of(row.lane);
    const Block to{direction == gather ? own : chosen, 0, size};
    const Block from{direction == gather ? chosen : own, 0, size};
    const Block operands[] = {to, direction == add ? to : from, from};
    row.loop(1, row.out().size(), operands);
  }

  Direction direction;
  Axes limits;           // the indexed array's
  View indexed, listed;  // over the indices' axes
  std::vector<View> indices;
  bool are_vectors;
  Index ordered_rows;  // of the second last axis, that one task takes in order
  bool is_one_task;    // whether one task takes all of the last axis

  Map row;  // moves what one index chooses
  Tiling tiling;
  ValueLoop values = nullptr;  // quicker, if that is a single value
  bool is_plain = false;       // whether the map's loop can take a row as it lies
};

Step plan(const Pairing& pairs) { return {pairs, pairs.work()}; }

}  // namespace

Step plan_gather(const View& out, const View& a, std::vector<View> indices) {
  return plan({gather, a, out, std::move(indices)});
}

Step plan_scatter(std::string_view op, const View& out, const View& values,
                  std::vector<View> indices) {
  require(op == "copy" || op == "add", "scatter: no such op");
  return plan({op == "add" ? add : put, out, values, std::move(indices)});
}

}  // namespace needle
