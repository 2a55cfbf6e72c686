// A run of small maps, as one instruction for each element. Setting up a map's loop costs as much
// as a dozen of these, and a program such as an ODE solver is little else.
#include <map>

#include "kernels.h"
#include "memory.h"

namespace needle {
namespace {

constexpr Index kMaxUnrolledElements = 8;

enum Opcode : std::uint16_t { copy, negate, add, subtract, multiply, divide, kScalarOps };
constexpr const char* kNames[] = {"copy", "negate", "add", "subtract", "multiply", "divide"};
constexpr int kOnDoubles = kScalarOps, kWholeMap = 2 * kScalarOps;

// Buffers are seen through windows of 64 KB, which keeps a long program small enough for the cache.
struct Address {
  std::uint16_t window, offset;
};
constexpr Index kWindowBytes = 1 << 16;
constexpr int kConstants = -1;  // in the place of a buffer's slot

struct Instruction {
  std::uint16_t opcode;
  Address operands[3];
};

class Unrolled {
 public:
  void append(Map& map) {
    const int opcode = opcode_of(map);
    if (opcode == kWholeMap) {
      const Tiling tiling = plan_tiles({&map, 1});
      whole_maps_.emplace_back(map, tiling);
      return code_.push_back({kWholeMap, {}});
    }
    for (Index element = 0; element < map.out().size(); ++element) {
      Instruction& instruction = code_.emplace_back(Instruction{std::uint16_t(opcode), {}});
      for (int i = 0; i < map.count; ++i) instruction.operands[i] = locate(map.views[i], element);
    }
  }

  void operator()(Bases bases) const {
    auto* starts = reinterpret_cast<char**>(scratch(Scratch::locals, windows_.size() * 8));
    for (const auto& [place, window] : windows_) {
      const auto& [slot, start] = place;
      const auto base = slot == kConstants ? std::intptr_t(constants_.data()) : bases[slot];
      starts[window] = reinterpret_cast<char*>(base + start);
    }
    auto next_whole = whole_maps_.begin();
    for (const Instruction& x : code_) {
      auto at = [&](int i) { return starts[x.operands[i].window] + x.operands[i].offset; };
      auto s = [&](int i) -> float& { return *reinterpret_cast<float*>(at(i)); };
      auto d = [&](int i) -> double& { return *reinterpret_cast<double*>(at(i)); };
      // clang-format off
      switch (x.opcode) {
        case copy:                  s(0) = s(1); break;
        case negate:                s(0) = -s(1); break;
        case add:                   s(0) = s(1) + s(2); break;
        case subtract:              s(0) = s(1) - s(2); break;
        case multiply:              s(0) = s(1) * s(2); break;
        case divide:                s(0) = s(1) / s(2); break;
        case kOnDoubles + copy:     d(0) = d(1); break;
        case kOnDoubles + negate:   d(0) = -d(1); break;
        case kOnDoubles + add:      d(0) = d(1) + d(2); break;
        case kOnDoubles + subtract: d(0) = d(1) - d(2); break;
        case kOnDoubles + multiply: d(0) = d(1) * d(2); break;
        case kOnDoubles + divide:   d(0) = d(1) / d(2); break;
        default:
          run_elementwise({&next_whole->first, 1}, next_whole->second, bases);
          ++next_whole;
      }
      // clang-format on
    }
  }

 private:
  static int opcode_of(Map& map) {
    auto is_in_lane = [&](const View& view) { return view.dtype == map.lane; };
    const bool is_plain = is_float(map.lane) && std::ranges::all_of(map.operands(), is_in_lane);
    for (int op = 0; is_plain && map.out().size() <= kMaxUnrolledElements && op < kScalarOps; ++op)
      if (map.loop == find_map_op(kNames[op]).loops[map.lane])
        return op + (map.lane == f64 ? kOnDoubles : 0);
    return kWholeMap;
  }

  Address locate(const View& view, Index element) {
    int slot = view.slot;
    Index offset = view.offset + view.offset_of(element, view.ndim);
    if (view.kind == View::scalar) {
      slot = kConstants, offset = constants_.size() * sizeof(Scalar);
      constants_.push_back(view.value);
    }
    const auto found = windows_.try_emplace({slot, offset & -kWindowBytes}, windows_.size()).first;
    require(windows_.size() <= 1 << 16, "program: too many maps are unrolled together");
    return {found->second, std::uint16_t(offset)};
  }

  std::vector<Instruction> code_;
  std::vector<Scalar> constants_;
  std::vector<std::pair<Map, Tiling>> whole_maps_;
  std::map<std::pair<int, Index>, std::uint16_t> windows_;  // by their buffers and starts
};

}  // namespace

Step plan_unrolled(std::vector<Map> maps) {
  Unrolled unrolled;
  double work = 0;
  for (Map& map : maps) {
    for (const View& view : map.operands())
      require(view.kind != View::tile, "program: an unrolled map has no scratch tiles");
    work += work_of({&map, 1});
    unrolled.append(map);
  }
  return {std::move(unrolled), work};
}

}  // namespace needle
