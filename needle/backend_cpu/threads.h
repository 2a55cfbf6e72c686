// The thread pool.
#pragma once

#include "view.h"

namespace needle {

constexpr int kMaxThreads = 256;
constexpr Index kChunks = 16;  // in each thread's share of the work: the unit of work stealing

int thread_count();
void set_thread_count(int count);

// How many threads `work` is worth, if each should get at least `grain` of it. Work that has been
// shared out already is not shared again.
Index threads_for(double work, double grain);

// Runs `kernel` on another thread, while this one calls `on_poll` every so often. If that throws,
// the kernel is canceled, and the exception goes on once it has stopped.
void run_cancellable(const std::function<void()>& kernel, void (*on_poll)());

// Throws if this thread works for a canceled kernel. Loops that can take long call it as they go.
void stop_if_canceled();

void run_parts(Index parts, void (*call)(const void* task, Index part), const void* task);

// Runs task(0) to task(parts - 1). A part goes to the same thread each time, if that thread is
// ready for it, so that it finds its data still in that core's cache.
template <class Task>
void parallel(Index parts, const Task& task) {
  if (parts == 1) return task(0);
  run_parts(parts, [](const void* t, Index part) { (*static_cast<const Task*>(t))(part); }, &task);
}

// Divides work in proportion to each thread's recent speed. It is for work that is too costly to
// cut into chunks, such as a product, each piece of which packs or reads one operand again.
class LoadBalancer {
 public:
  explicit LoadBalancer(Index parts);

  // The fraction of the work of parts [first, last) that falls to those before `part`.
  double before(Index part, Index first, Index last) const {
    return (sums[part] - sums[first]) / (sums[last] - sums[first]);
  }

  // As `parallel`. Each task returns how much work it did, in any unit.
  void run(const std::function<double(Index part)>& task) const;

 private:
  Index parts;
  double sums[kMaxThreads + 1];
};

// Runs task(first, last) over all of [0, count), with work stealing: each thread takes chunks from
// its own even share and then from the others', so that a slow or busy core delays no one.
template <class Task>
void parallel_range(Index count, Index parts, const Task& task) {
  parts = std::min(parts, count);
  if (parts <= 1) return task(0, count);
  struct alignas(128) Share {
    Index next;
  } shares[kMaxThreads];
  for (Index part = 0; part < parts; ++part) shares[part].next = count * part / parts;
  const Index chunk = ceil_div(count, parts * kChunks);
  parallel(parts, [&](Index own) {
    for (Index i = 0; i < parts; ++i) {
      const Index part = (own + i) % parts, end = count * (part + 1) / parts;
      for (Index at; (at = __atomic_fetch_add(&shares[part].next, chunk, __ATOMIC_RELAXED)) < end;)
        task(at, std::min(end, at + chunk));
    }
  });
}

}  // namespace needle
