// Chooses the build of the inner loops.
#include "kernels.h"

namespace needle {
namespace {

struct Build {
  std::string name;
  const Loops& loops;
};

std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    builds.push_back({"avx512", avx512_loops()});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    builds.push_back({"avx2", avx2_loops()});
#endif
  builds.push_back({"baseline", baseline_loops()});
  return builds;
}

const Loops* chosen = &baseline_loops();

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.push_back(build.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Build& build : runnable_builds())
    if (build.name == name) return void(chosen = &build.loops);
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

const Loops& loops() { return *chosen; }

// Intel's CPUs have the instruction too, but their FMAs are faster than it.
bool has_fast_bfloat16() {
#if defined(__x86_64__)
  return chosen->bfloat16.multiply && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace needle
