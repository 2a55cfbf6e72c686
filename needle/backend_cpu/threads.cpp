#include "threads.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <future>
#include <mutex>
#include <numeric>
#include <thread>
#include <utility>

#include "system.h"

namespace needle {
namespace {

// Long enough to span the Python between two kernels of one training step.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(500);
constexpr auto kPollInterval = std::chrono::milliseconds(50);
constexpr double kMinSpeed = 0.25, kSpeedSmoothing = 0.125;

// The flag of the kernel that this thread works for, if that can be canceled.
thread_local const std::atomic<bool>* canceled = nullptr;

thread_local bool in_parallel_region = false;

// Polls for a moment, then offers the core to anyone else who wants it.
template <class Ready>
bool poll(Ready ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // its `yield` takes no time
#endif
  }
  std::this_thread::yield();
  return false;
}

// A posted part belongs to whoever claims it first. The caller takes back any that a worker has
// not started, so a worker that is asleep, or has lost its core, holds nobody up.
struct alignas(128) Worker {
  enum State { idle, posted, claimed };
  std::atomic<State> state{idle};
  std::atomic<bool> asleep{false};
  void (*call)(const void*, Index);
  const void* task;
  const std::atomic<bool>* task_canceled;
  std::exception_ptr failure;
  std::mutex mutex;
  std::condition_variable wake;

  void post(void (*new_call)(const void*, Index), const void* new_task) {
    call = new_call, task = new_task, task_canceled = canceled;
    state = posted;
    if (!asleep) return;
    {
      std::lock_guard lock(mutex);
    }
    wake.notify_one();
  }

  void run_if_unclaimed(Index part) {
    State expected = posted;
    if (!state.compare_exchange_strong(expected, claimed)) return;
    canceled = task_canceled, in_parallel_region = true;
    try {
      call(task, part);
    } catch (...) {
      failure = std::current_exception();
    }
    in_parallel_region = false;
    state.store(idle, std::memory_order_release);
  }

  [[noreturn]] void serve(Index part) {
    auto has_work = [&] { return state == posted; };
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinBeforeSleep;
      while (!poll(has_work)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        std::unique_lock lock(mutex);
        asleep = true;
        if (!has_work()) wake.wait(lock);
        asleep = false;
        break;
      }
      run_if_unclaimed(part);
    }
  }
};

struct Pool {
  std::atomic<bool> in_use{false};
  Index started = 1;  // worker 0 stands for the caller
  Worker workers[kMaxThreads];
  std::atomic<double> speed_offsets[kMaxThreads] = {};  // each thread's relative speed, minus 1

  void start(Index count) {
    try {
      for (; started < count; ++started)
        std::thread(&Worker::serve, &workers[started], started).detach();
    } catch (const std::exception&) {
      // Out of threads: the caller will claim their parts.
    }
  }
};

// Never destroyed: its threads outlive main. A forked child has none of them, and starts afresh.
Pool* pool = (on_fork([] { pool = new Pool; }), new Pool);
std::atomic<int> threads{1};

}  // namespace

int thread_count() { return threads.load(std::memory_order_relaxed); }

Index threads_for(double work, double grain) {
  if (work < 2 * grain || in_parallel_region) return 1;
  return Index(std::min<double>(work / grain, thread_count()));
}

void set_thread_count(int count) {
  require(count >= 1 && count <= kMaxThreads, "the number of threads must be from 1 to 256");
  threads = count;
}

void run_cancellable(const std::function<void()>& kernel, void (*on_poll)()) {
  std::atomic<bool> flag{false};
  std::future<void> done;  // whose destructor waits for the kernel
  try {
    done = std::async(std::launch::async, [&] { canceled = &flag, kernel(); });
  } catch (const std::system_error&) {
    return kernel();  // out of threads
  }
  try {
    while (done.wait_for(kPollInterval) == std::future_status::timeout) on_poll();
  } catch (...) {
    flag = true;
    throw;
  }
  done.get();
}

void stop_if_canceled() {
  if (canceled && *canceled) throw std::runtime_error("the kernel was canceled");
}

void run_parts(Index parts, void (*call)(const void*, Index), const void* task) {
  if (pool->in_use.exchange(true, std::memory_order_acquire)) {
    for (Index part = 0; part < parts; ++part) call(task, part);
    return;
  }
  pool->start(parts);
  Worker* workers = pool->workers;
  for (Index part = parts - 1; part >= 0; --part) workers[part].post(call, task);
  for (Index part = 0; part < parts; ++part) workers[part].run_if_unclaimed(part);
  std::exception_ptr failure;
  for (Index part = 0; part < parts; ++part) {
    while (!poll([&] { return workers[part].state == Worker::idle; })) continue;
    if (workers[part].failure) failure = std::exchange(workers[part].failure, nullptr);
  }
  pool->in_use.store(false, std::memory_order_release);
  if (failure) std::rethrow_exception(failure);
}

LoadBalancer::LoadBalancer(Index parts) : parts(parts) {
  sums[0] = 0;
  for (Index i = 0; i < parts; ++i)
    sums[i + 1] = sums[i] + 1 + pool->speed_offsets[i].load(std::memory_order_relaxed);
}

void LoadBalancer::run(const std::function<double(Index)>& task) const {
  double speeds[kMaxThreads];
  parallel(parts, [&](Index part) {
    const auto start = std::chrono::steady_clock::now();
    const double work = task(part);
    speeds[part] = work / (1 + (std::chrono::steady_clock::now() - start).count());
  });
  const double mean = std::accumulate(speeds, speeds + parts, 0.0) / parts;
  for (Index i = 0; i < parts; ++i) {
    // A thread that got no work counts as average, so that it will be tried again.
    const double measured = speeds[i] > 0 ? std::max(speeds[i] / mean, kMinSpeed) : 1;
    const double speed = std::lerp(sums[i + 1] - sums[i], measured, kSpeedSmoothing);
    pool->speed_offsets[i].store(speed - 1, std::memory_order_relaxed);
  }
}

}  // namespace needle
