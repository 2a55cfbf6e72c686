// All that the kernels need from the operating system, and that differs between systems.
#pragma once

#include <cstddef>

namespace needle {

std::size_t physical_memory();

// Returns null if there is no room.
void* allocate_aligned(std::size_t bytes, std::size_t alignment);
void free_aligned(void* data);

// Advice, which only Linux takes. Discarded pages lose their contents.
void prefer_huge_pages(void* data, std::size_t bytes);
void discard_pages(void* data, std::size_t bytes);

// Has `handler` run in the child of every fork.
void on_fork(void (*handler)());

// Whether the system saves a thread's AVX-512 registers, though XCR0 does not say so yet.
bool enables_avx512_on_first_use();

}  // namespace needle
