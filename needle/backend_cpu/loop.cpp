// Runs several steps on one block of rows after another, so that each block stays in cache.
#include "kernels.h"
#include "memory.h"
#include "threads.h"

namespace needle {

constexpr double kGrain = 32768;

Step plan_loop(Index count, std::vector<View> parts, Index local_bytes, std::vector<Step> steps) {
  double work = 0;
  for (const Step& step : steps) work += count * step.work;
  auto run = [=](Bases bases) {
    parallel_range(count, threads_for(work, kGrain), [&](Index first, Index last) {
      std::vector<std::intptr_t> inner(parts.size() + 1);
      inner.back() = reinterpret_cast<std::intptr_t>(scratch(Scratch::locals, local_bytes));
      for (Index i = first; i < last; ++i) {
        stop_if_canceled();
        for (std::size_t j = 0; j < parts.size(); ++j)
          inner[j] = bases[parts[j].slot] + parts[j].offset + i * parts[j].strides[0];
        for (const Step& step : steps) step.run(inner.data());
      }
    });
  };
  return {run, work};
}

}  // namespace needle
