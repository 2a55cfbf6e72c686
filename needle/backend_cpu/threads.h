// The thread pool.
#pragma once

#include "view.h"

namespace needle {

constexpr int kMaxThreads = 256;
constexpr Index kBites = 16;  // into which work is cut, for threads to help each other with

int thread_count();
void set_thread_count(int count);

// How many threads `work` is worth, if each should get at least `grain` of it. Work that has been
// shared out already is not shared again.
Index threads_for(double work, double grain);

// Runs `kernel` on another thread, while this one calls `watch` every so often. If that throws, the
// kernel is cancelled, and the exception goes on once it has stopped.
void run_watched(const std::function<void()>& kernel, void (*watch)());

// Throws if this thread works for a cancelled kernel. Loops that can take long call it as they go.
void stop_if_cancelled();

void run_parts(Index parts, void (*call)(const void* task, Index part), const void* task);

// Runs task(0) to task(parts - 1). A part goes to the same thread each time, if that thread is
// ready for it, so that it finds its data still in that core's cache.
template <class Task>
void parallel(Index parts, const Task& task) {
  if (parts == 1) return task(0);
  run_parts(parts, [](const void* t, Index part) { (*static_cast<const Task*>(t))(part); }, &task);
}

// Shares out work that would suffer from being cut into bites, by how fast each thread has lately
// been. A product is such work: each piece of it packs or reads one operand all over again.
class Paces {
 public:
  explicit Paces(Index parts);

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

// Runs task(first, last) over all of [0, count). Each thread starts on its own even share, a bite
// at a time, and then helps with the others', so that a slow or busy core does not set the pace.
template <class Task>
void parallel_range(Index count, Index parts, const Task& task) {
  parts = std::min(parts, count);
  if (parts <= 1) return task(0, count);
  struct alignas(128) Share {
    Index next;
  } shares[kMaxThreads];
  for (Index part = 0; part < parts; ++part) shares[part].next = count * part / parts;
  const Index bite = ceil_div(count, parts * kBites);
  parallel(parts, [&](Index own) {
    for (Index i = 0; i < parts; ++i) {
      const Index part = (own + i) % parts, end = count * (part + 1) / parts;
      for (Index at; (at = __atomic_fetch_add(&shares[part].next, bite, __ATOMIC_RELAXED)) < end;)
        task(at, std::min(end, at + bite));
    }
  });
}

}  // namespace needle
