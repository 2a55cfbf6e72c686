#include "system.h"

#include <cstdlib>

#if defined(_WIN32)
#include <malloc.h>
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace needle {

#if defined(_WIN32)
std::size_t physical_memory() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

// Windows commits the padding too, and has no huge pages to align to, so a page is enough.
void* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  return _aligned_malloc(bytes, alignment < 4096 ? alignment : 4096);
}

void free_aligned(void* data) { _aligned_free(data); }
void on_fork(void (*)()) {}
#else
std::size_t physical_memory() {
  return std::size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

void* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  void* data = nullptr;
  return posix_memalign(&data, alignment, bytes) == 0 ? data : nullptr;
}

void free_aligned(void* data) { std::free(data); }
void on_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }
#endif

#if defined(__linux__)
void prefer_huge_pages(void* data, std::size_t bytes) { madvise(data, bytes, MADV_HUGEPAGE); }
void discard_pages(void* data, std::size_t bytes) { madvise(data, bytes, MADV_DONTNEED); }
#else
void prefer_huge_pages(void*, std::size_t) {}
void discard_pages(void*, std::size_t) {}
#endif

bool enables_avx512_on_first_use() {
  int enables = 0;
#if defined(__APPLE__)
  std::size_t size = sizeof enables;
  sysctlbyname("hw.optional.avx512f", &enables, &size, nullptr, 0);
#endif
  return enables;
}

}  // namespace needle
