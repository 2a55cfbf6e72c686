#include "memory.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <new>
#include <utility>

#include "system.h"

namespace needle {
namespace {

constexpr std::size_t kLine = 64, kHugePage = 2 << 20;
constexpr std::size_t kLarge = 128 << 10, kSlack = 32 << 20;
constexpr int kClassesPerDoubling = 8, kClasses = 64 * kClassesPerDoubling;

const std::size_t physical = physical_memory();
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
  std::size_t spare;  // while it serves a smaller size class, the difference
  int size_class;
};

Header* idle[kClasses];
bool asked_before[kClasses];
std::size_t idle_bytes = 0, used_bytes = 0, spare_bytes = 0, most_used = 0, ever_trimmed = 0;

// Only the first `wanted` bytes get huge pages, so that rounding a size up takes no memory.
char* aligned(std::size_t bytes, std::size_t wanted) {
  const bool large = kReuse && bytes >= kHugePage / 2;
  if (large) bytes = std::max(bytes, kHugePage);
  void* data = allocate_aligned(bytes, large ? kHugePage : kLine);
  // Contiguous physical pages also spread a weight evenly over the sets of the L2 cache.
  if (data && large) prefer_huge_pages(data, std::max(wanted, kHugePage));
  return static_cast<char*>(data);
}

void free_block(Header* block) {
  // glibc would keep the pages of a block of up to 32 MB.
  if (kReuse && block->bytes >= kHugePage) discard_pages(block, block->bytes);
  free_aligned(block);
}

Header* take_idle(int size_class) {
  Header* block = std::exchange(idle[size_class], idle[size_class]->next);
  idle_bytes -= block->bytes;
  return block;
}

void free_idle(std::size_t keep = 0) {
  for (int i = kClasses - 1; i >= 0; --i)
    while (idle[i] && idle_bytes > keep) free_block(take_idle(i));
}

// A large request may take a block of up to twice its size, since a network's layers differ.
Header* reuse(int size_class, std::size_t bytes) {
  const bool may_waste = bytes >= kHugePage / 2 && spare_bytes < most_used / 8;
  for (int i = size_class; i <= size_class + may_waste * kClassesPerDoubling; ++i)
    if (idle[i]) return take_idle(i);
  return nullptr;
}

// Before the pool grows, idle blocks go, so that it stays near the most that was ever in use. The
// margin widens with what has had to go, so that a loop soon stops paying for fresh pages.
void make_room(int size_class, std::size_t bytes) {
  // A large size that is new marks a new phase, such as training after loading, or a longer cache.
  if (!std::exchange(asked_before[size_class], true) && bytes >= kLarge) return free_idle();
  const std::size_t before = idle_bytes, margin = std::min(ever_trimmed / 16, most_used / 2);
  const std::size_t below_peak = most_used - std::min(most_used, used_bytes + bytes);
  if (idle_bytes > below_peak + margin + kSlack) free_idle(below_peak + margin + kSlack);
  ever_trimmed += before - idle_bytes;
}

}  // namespace

void* allocate(std::size_t bytes) {
  if (bytes > physical) return nullptr;
  // Eight sizes to each power of two, so at most an eighth is wasted.
  const int shift = std::bit_width(bytes | 511) - 4;
  const std::size_t steps = (bytes >> shift) + 1, rounded = steps << shift;
  const int size_class = kClassesPerDoubling * shift + steps;
  Header* block = reuse(size_class, rounded);
  if (!block) {
    make_room(size_class, rounded);
    const std::size_t total = kLine + (kReuse ? rounded : bytes);
    char* fresh = aligned(total, kLine + bytes);
    if (!fresh) {
      free_idle();
      fresh = aligned(total, kLine + bytes);
    }
    if (!fresh) return nullptr;
    block = new (fresh) Header{nullptr, rounded, 0, size_class};
  }
  spare_bytes += block->spare = block->bytes - rounded;
  most_used = std::max(most_used, used_bytes += block->bytes);
  return reinterpret_cast<char*>(block) + kLine;
}

void release(void* data) {
  auto* block = reinterpret_cast<Header*>(static_cast<char*>(data) - kLine);
  used_bytes -= block->bytes, spare_bytes -= block->spare;
  if (kReuse && idle_bytes + block->bytes <= most_idle) {
    block->next = std::exchange(idle[block->size_class], block);
    idle_bytes += block->bytes;
    return;
  }
  free_block(block);
}

char* scratch(Scratch purpose, std::size_t bytes) {
  thread_local struct Area {
    char* data = nullptr;
    std::size_t bytes = 0;
    ~Area() { free_aligned(data); }
  } areas[int(Scratch::count)];
  Area& area = areas[int(purpose)];
  if (area.bytes < bytes) {
    char* larger = aligned(bytes, bytes);
    if (!larger) throw std::bad_alloc();
    free_aligned(std::exchange(area.data, larger));
    area.bytes = bytes;
  }
  return area.data;
}

}  // namespace needle
