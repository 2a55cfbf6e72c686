// Compiled once for each instruction set, with NEEDLE_LOOPS naming the result.
#include "map.h"
#include "matmul.h"
#include "nn.h"
#include "reduce.h"

namespace needle {
namespace {

template <class T, class... Others>
constexpr void add_conversions(Loops& loops, Dtype lane) {
  int dtype = 0;
  ((loops.to_lanes[lane][dtype] = convert<T, Others>,
    loops.from_lanes[lane][dtype++] = convert<Others, T>),
   ...);
}

template <class T>
constexpr void add_lane_type(Loops& loops, Dtype lane) {
  add_conversions<T, float, double, Index, Flag, std::uint8_t, std::int8_t, std::uint16_t,
                  std::int16_t, std::uint32_t, std::int32_t, std::uint64_t>(loops, lane);
  loops.reductions[lane][sum] = {reduce_loop<T, Sum<T>>, is_float(lane) ? f64 : i64};
  loops.reductions[lane][max] = {reduce_loop<T, Extreme<T, true>>, lane};
  loops.reductions[lane][min] = {reduce_loop<T, Extreme<T, false>>, lane};
  loops.reductions[lane][argmax] = {reduce_loop<T, Argmax<T>>, i64};
  loops.matmul[lane] = {kLanes<T>, kPanelVectors, nullptr, nullptr, nullptr, plain_dots<T>};
  if constexpr (std::is_floating_point_v<T>) {
    loops.matmul[lane].multiply = multiply<T>;
    loops.matmul[lane].pack = pack<T>;
    loops.matmul[lane].dots = dots<T>;
    loops.softmax_loss[lane] = softmax_loss<T>;
    loops.random[lane] = uniform<T>;
  }
}

// Built at compile time: loading the module must run no instruction that the CPU may lack.
constexpr Loops kLoops = [] {
  Loops loops{};
  loops.maps = kMapOps;
  add_lane_type<float>(loops, f32);
  add_lane_type<double>(loops, f64);
  add_lane_type<Index>(loops, i64);
  return loops;
}();

}  // namespace

const Loops& NEEDLE_LOOPS() { return kLoops; }

}  // namespace needle
