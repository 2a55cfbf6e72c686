// The thread pool.
#pragma once

#include "view.h"

namespace needle {

constexpr int kMaxThreads = 256;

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

// Runs task(first, last) over even shares of [0, count).
template <class Task>
void parallel_range(Index count, Index parts, const Task& task) {
  parts = std::min(parts, count);
  if (parts <= 1) return task(0, count);
  parallel(parts, [&](Index part) { task(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace needle
