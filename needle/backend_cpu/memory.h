// Aligned memory that is reused, since fresh pages cost more than most kernels do.
#pragma once

#include <cstddef>

namespace needle {

// Returns null if the machine has no such room. Calls to these two must not overlap.
void* allocate(std::size_t bytes);
void release(void* data);

// Memory that the calling thread may use until its next request for the same purpose.
enum class Scratch { staging, tiles, packed_a, packed_b, partial_sums, labels, locals, count };
char* scratch(Scratch purpose, std::size_t bytes);

}  // namespace needle
