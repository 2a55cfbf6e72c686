// The fused softmax loss, and uniform random numbers.
#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {
namespace {

constexpr double kGrain = 16384;

bool contiguous(const View& view) {
  const Axes flat = view.merged(0, view.ndim);
  return flat.size() <= 1 || (flat.ndim == 1 && flat.strides[0] == size_of(view.dtype));
}

}  // namespace

Step plan_softmax_loss(const View& losses, const View& grads, const View& logits,
                       const View& labels) {
  require(is_float(logits.dtype) && losses.dtype == logits.dtype && grads.dtype == logits.dtype &&
              !is_float(labels.dtype),
          "softmax_loss: needs floats of one dtype, and integer labels");
  require(logits.ndim == 2 && grads.ndim == 2 && losses.ndim == 1 && labels.ndim == 1 &&
              std::equal(logits.shape, logits.shape + 2, grads.shape) &&
              losses.shape[0] == logits.shape[0] && labels.shape[0] == logits.shape[0] &&
              contiguous(losses) && contiguous(grads),
          "softmax_loss: the shapes do not fit");
  const Index rows = logits.shape[0], classes = logits.shape[1], size = size_of(logits.dtype);
  require(classes <= INT32_MAX, "softmax_loss: at most 2^31 - 1 classes");
  const double work = logits.size();
  auto run = [=](Bases bases) {
    char* copied = scratch(Scratch::labels, rows * sizeof(Index));
    loops().to_lanes[i64][labels.dtype](1, rows, {copied, 0, sizeof(Index)},
                                        {labels.data(bases), 0, labels.strides[0]});
    const Index* label = reinterpret_cast<Index*>(copied);
    for (Index i = 0; i < rows; ++i)
      if (label[i] < 0 || label[i] >= classes)
        throw std::out_of_range("label " + std::to_string(label[i]) + " is out of range for " +
                                std::to_string(classes) + " classes");
    parallel_range(rows, threads_for(work, kGrain), [&](Index first, Index last) {
      loops().softmax_loss[logits.dtype](
          last - first, classes, {losses.data(bases) + first * size, size, 0},
          {grads.data(bases) + first * classes * size, classes * size, size},
          {logits.data(bases) + first * logits.strides[0], logits.strides[0], logits.strides[1]},
          label + first);
    });
  };
  return {run, work};
}

Step plan_random(const View& out, const View& key) {
  require(is_float(out.dtype) && contiguous(out), "random: the output must be contiguous floats");
  require(key.dtype == i64 && key.size() == 1, "random: the key must be one int64");
  const Index count = out.size();
  auto run = [=](Bases bases) {
    const Index value = *reinterpret_cast<const Index*>(key.data(bases));
    parallel_range(count, threads_for(count, kGrain), [&](Index first, Index last) {
      loops().random[out.dtype](out.data(bases), first, last, value);
    });
  };
  return {run, double(count)};
}

}  // namespace needle
