#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <utility>

namespace needle {
namespace {

constexpr std::size_t kLine = 64, kHugePage = 2 << 20;
constexpr std::size_t kSlack = 32 << 20;

const std::size_t physical = std::size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
// A large model's step must find its memory again, or it would pay for fresh pages every time.
const std::size_t most_idle = std::max<std::size_t>(512 << 20, physical / 8);

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuse = false;  // which would hide overruns, and uses after free
#else
constexpr bool kReuse = true;
#endif

// Sits in the cache line before the data.
struct Header {
  Header* next;
  std::size_t bytes;
  int size_class;
};

Header* idle[64 * 8];
bool asked_before[64 * 8];
std::size_t idle_bytes = 0, used_bytes = 0, most_used = 0;

char* aligned(std::size_t bytes) {
  const bool large = kReuse && bytes >= kHugePage / 2;
  if (large) bytes = std::max(bytes, kHugePage);
  void* data = nullptr;
  if (posix_memalign(&data, large ? kHugePage : kLine, bytes) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  // Contiguous physical pages also spread a weight evenly over the sets of the L2 cache.
  if (large) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return static_cast<char*>(data);
}

void free_idle() {
  for (Header*& list : idle)
    while (list) std::free(std::exchange(list, list->next));
  idle_bytes = 0;
}

}  // namespace

void* allocate(std::size_t bytes) {
  if (bytes > physical) return nullptr;
  // Eight sizes to each power of two, so at most an eighth is wasted.
  const int shift = std::bit_width(bytes | 511) - 4;
  const std::size_t steps = (bytes >> shift) + 1;
  const int size_class = 8 * shift + steps;
  Header* block = idle[size_class];
  if (block) {
    idle[size_class] = block->next;
    idle_bytes -= block->bytes;
  } else {
    // Sizes that nobody asks for any more must not pile up.
    // A large size that is new marks a new phase, such as training after loading.
    const bool new_phase = !std::exchange(asked_before[size_class], true) && bytes >= kHugePage;
    if (new_phase || idle_bytes + used_bytes > most_used + most_used / 2 + kSlack) free_idle();
    const std::size_t total = kLine + (kReuse ? steps << shift : bytes);
    char* fresh = aligned(total);
    if (!fresh) {
      free_idle();
      fresh = aligned(total);
    }
    if (!fresh) return nullptr;
    block = new (fresh) Header{nullptr, steps << shift, size_class};
  }
  most_used = std::max(most_used, used_bytes += block->bytes);
  return reinterpret_cast<char*>(block) + kLine;
}

void release(void* data) {
  auto* block = reinterpret_cast<Header*>(static_cast<char*>(data) - kLine);
  used_bytes -= block->bytes;
  if (kReuse && idle_bytes + block->bytes <= most_idle) {
    block->next = std::exchange(idle[block->size_class], block);
    idle_bytes += block->bytes;
    return;
  }
  std::free(block);
}

char* scratch(Scratch purpose, std::size_t bytes) {
  thread_local struct Area {
    char* data = nullptr;
    std::size_t bytes = 0;
    ~Area() { std::free(data); }
  } areas[int(Scratch::count)];
  Area& area = areas[int(purpose)];
  if (area.bytes < bytes) {
    char* larger = aligned(bytes);
    if (!larger) throw std::bad_alloc();
    std::free(std::exchange(area.data, larger));
    area.bytes = bytes;
  }
  return area.data;
}

}  // namespace needle
