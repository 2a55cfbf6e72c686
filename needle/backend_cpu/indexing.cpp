// Gather and scatter: rows chosen by one list of indices for each leading axis.
#include <cstring>

#include "kernels.h"
#include "threads.h"

namespace needle {
namespace {

constexpr double kGrain = 32768;

// Pairs row i of `listed` with the row of `indexed` that the i-th indices choose.
struct Pairing {
  View indexed, listed;
  std::vector<View> indices;
  View indexed_row, listed_row;  // in slots 0 and 1

  Pairing(const View& indexed, const View& listed, std::vector<View> lists)
      : indexed(indexed), listed(listed), indices(std::move(lists)) {
    const int axes = indices.size();
    require(axes >= 1 && axes <= indexed.ndim && listed.ndim == indexed.ndim - axes + 1 &&
                std::equal(listed.shape + 1, listed.shape + listed.ndim, indexed.shape + axes),
            "index: the shapes do not fit");
    for (const View& index : indices)
      require((index.dtype == i64 || index.dtype == u64) && index.ndim == 1 &&
                  index.shape[0] == listed.shape[0],
              "index: indices must be 64-bit vectors, with one entry for each row");
    indexed_row = row_of(indexed, axes, 0), listed_row = row_of(listed, 1, 1);
  }

  static View row_of(View view, int leading, int slot) {
    view.ndim -= leading, view.slot = slot, view.offset = 0;
    std::memmove(view.shape, view.shape + leading, view.ndim * sizeof(Index));
    std::memmove(view.strides, view.strides + leading, view.ndim * sizeof(Index));
    return view;
  }

  // Every index is checked before anything is written.
  std::vector<Index> offsets(Bases bases) const {
    std::vector<Index> result(listed.shape[0]);
    for (std::size_t axis = 0; axis < indices.size(); ++axis) {
      const Index n = indexed.shape[axis], least = indices[axis].dtype == u64 ? 0 : -n;
      const char* at = indices[axis].data(bases);
      for (Index& offset : result) {
        const Index i = *reinterpret_cast<const Index*>(at);
        if (i < least || i >= n)
          throw std::out_of_range("index " + std::to_string(i) +
                                  " is out of range for an axis of size " + std::to_string(n));
        offset += (i < 0 ? i + n : i) * indexed.strides[axis];
        at += indices[axis].strides[0];
      }
    }
    return result;
  }

  Step plan(std::string_view op, std::initializer_list<View> operands, bool threaded) const {
    Map row;
    for (const View& operand : operands) row.views[row.count++] = operand;
    row.plan(op);
    const Tiling tiling = plan_tiles({&row, 1});
    const double work = listed.size();
    auto run = [*this, row, tiling, work, threaded](Bases bases) {
      const std::vector<Index> chosen = offsets(bases);
      const Index threads = threaded ? threads_for(work, kGrain) : 1;
      parallel_range(chosen.size(), threads, [&](Index first, Index last) {
        for (Index i = first; i < last; ++i) {
          const std::intptr_t rows[] = {bases[indexed.slot] + indexed.offset + chosen[i],
                                        bases[listed.slot] + listed.offset + i * listed.strides[0]};
          run_elementwise({&row, 1}, tiling, rows);
        }
      });
    };
    return {run, work};
  }
};

}  // namespace

Step plan_gather(const View& out, const View& a, std::vector<View> indices) {
  const Pairing pairs(a, out, std::move(indices));
  return pairs.plan("copy", {pairs.listed_row, pairs.indexed_row}, true);
}

// Rows go in order, on one thread, since an index may repeat.
Step plan_scatter(std::string_view op, const View& out, const View& values,
                  std::vector<View> indices) {
  const Pairing pairs(out, values, std::move(indices));
  if (op == "copy") return pairs.plan(op, {pairs.indexed_row, pairs.listed_row}, false);
  return pairs.plan(op, {pairs.indexed_row, pairs.indexed_row, pairs.listed_row}, false);
}

}  // namespace needle
