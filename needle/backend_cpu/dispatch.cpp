// Finds which builds of the inner loops this CPU can run, and holds the chosen one.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "kernels.h"
#include "system.h"

namespace needle {
namespace {

struct Cpu {
  bool avx2 = false, avx512 = false, bfloat16 = false, is_amd = false;
};

#if defined(__x86_64__)
struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// All zeros if the CPU has no such leaf.
Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers r;
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Not by __builtin_cpu_supports, which reports nothing in a library that zig has linked.
Cpu detect_cpu() {
  if (!has_all(cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA)) return {};
  // XCR0 says which registers the system saves when it switches threads.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
  unsigned xcr0;
  asm volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
  const Registers features = cpuid(7);
  Cpu cpu;
  cpu.avx2 = has_all(xcr0, kYmmState) && has_all(features.ebx, bit_AVX2);
  cpu.avx512 = cpu.avx2 && (has_all(xcr0, kZmmState) || enables_avx512_on_first_use()) &&
               has_all(features.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  cpu.bfloat16 = features.eax >= 1 && has_all(cpuid(7, 1).eax, bit_AVX512BF16);
  cpu.is_amd = cpuid(0).ebx == signature_AMD_ebx;
  return cpu;
}
#else
Cpu detect_cpu() { return {}; }
#endif

const Cpu cpu = detect_cpu();
const Loops* chosen = nullptr;  // set while needle.backend_cpu is imported

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  if (cpu.avx512) names.push_back("avx512");
  if (cpu.avx2) names.push_back("avx2");
  names.push_back("baseline");
  return names;
}

void use_loops(const std::string& instruction_set, const std::string& label, const Loops* table) {
  require(label == instruction_set + " " NEEDLE_LOOPS_HASH, "they come from another build");
  chosen = table;
}

const Loops& loops() { return *chosen; }

// Intel's CPUs have the instruction too, but their FMAs are faster than it.
bool has_fast_bfloat16() { return chosen->bfloat16.multiply && cpu.bfloat16 && cpu.is_amd; }

}  // namespace needle
