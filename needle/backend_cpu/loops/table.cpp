// Compiled once for each instruction set, into a Python module that holds only its table of loops.
#include <Python.h>

#include "bfloat16.h"
#include "map.h"
#include "matmul.h"
#include "mersenne_twister.h"
#include "nn.h"
#include "reduce.h"
#include "winograd.h"

namespace needle {
namespace {

// Calls f<T>(dtype) for each dtype, where T is the type that it is stored as.
template <class F>
constexpr void each_dtype(F f) {
  [&]<class... T>(int dtype) {
    (f.template operator()<T>(Dtype(dtype++)), ...);
  }.template operator()<float, double, Index, Flag, std::uint8_t, std::int8_t, std::uint16_t,
                        std::int16_t, std::uint32_t, std::int32_t, std::uint64_t>(0);
}

template <class Stored>
constexpr void add_reductions(Loops& loops, Dtype dtype) {
  using T = std::conditional_t<std::is_floating_point_v<Stored>, Stored, Index>;
  const Dtype lane = is_float(dtype) ? dtype : i64;
  loops.reductions[dtype][sum] = {reduce_loop<T, Stored, Sum<T>>, is_float(lane) ? f64 : i64};
  loops.reductions[dtype][max] = {reduce_loop<T, Stored, Extreme<T, true>>, lane};
  loops.reductions[dtype][min] = {reduce_loop<T, Stored, Extreme<T, false>>, lane};
  loops.reductions[dtype][argmax] = {reduce_loop<T, Stored, Argmax<T>>, i64};
  if constexpr (std::is_floating_point_v<T>)
    loops.reductions[dtype][norm] = {reduce_loop<T, T, Norm<T>>, f64};
}

template <class T>
constexpr void add_lane_type(Loops& loops, Dtype lane) {
  each_dtype([&]<class Stored>(Dtype dtype) {
    loops.to_lanes[lane][dtype] = convert<T, Stored>;
    loops.from_lanes[lane][dtype] = convert<Stored, T>;
  });
  loops.matmul[lane] = {kLanes<T>, kPanelVectors, {}, {}, {}, {}, plain_dots<T>};
  if constexpr (std::is_floating_point_v<T>) {
    loops.matmul[lane].multiply = multiply<T>;
    loops.matmul[lane].multiply_interleaved = multiply_interleaved<T>;
    loops.matmul[lane].pack = pack<T>;
    loops.matmul[lane].dots = dots<T>;
    loops.softmax_loss[lane] = softmax_loss<T>;
    loops.random[lane] = uniform<T>;
    loops.box_muller[lane] = box_muller<T>;
  }
}

constexpr Loops kLoops = [] {
  Loops loops{};
  loops.maps = kMapOps;
  loops.chains[plus] = kChainsFrom<std::plus<>>;
  loops.chains[minus] = kChainsFrom<std::minus<>>;
  loops.chains[times] = kChainsFrom<std::multiplies<>>;
  add_lane_type<float>(loops, f32);
  add_lane_type<double>(loops, f64);
  add_lane_type<Index>(loops, i64);
  loops.next_words = next_words;
  loops.winograd = kWinogradLoops;
#if defined(__AVX512F__)
  loops.bfloat16 = {multiply<float, AccumulatePairs>, pack_along, pack_across};
#endif
  loops.to_lanes[boolean][boolean] = loops.from_lanes[boolean][boolean] = convert<Flag, Flag>;
  each_dtype([&]<class Stored>(Dtype dtype) { add_reductions<Stored>(loops, dtype); });
  return loops;
}();

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native_" NEEDLE_ISA, {}, -1, {}, {}, {}, {}, {}};

}  // namespace
}  // namespace needle

PyMODINIT_FUNC NEEDLE_INIT() {
  PyObject* module = PyModule_Create(&needle::definition);
  if (!module) return nullptr;
  auto* loops = const_cast<needle::Loops*>(&needle::kLoops);
  PyObject* table = PyCapsule_New(loops, NEEDLE_ISA " " NEEDLE_LOOPS_HASH, nullptr);
  if (PyModule_AddObjectRef(module, "table", table) < 0) Py_CLEAR(module);
  Py_XDECREF(table);
  return module;
}
