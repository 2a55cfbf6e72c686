// The kernels. Each checks its operands and plans its work once, and returns a step to run.
// backend/protocol.py says what they compute. The matrix product has a header of its own.
#pragma once

#include <vector>

#include "elementwise.h"

namespace needle {

// The instruction sets that this CPU can run, best first, and the choice of one's loops.
std::vector<std::string> instruction_sets();
void use_loops(const std::string& instruction_set, const std::string& label, const Loops* table);
const Loops& loops();
bool has_fast_bfloat16();

Step plan_elementwise(std::vector<Map> maps);
Step plan_unrolled(std::vector<Map> maps);
Step plan_reduce(std::string_view op, const View& out, const View& a, bool in_loop);
Step plan_gather(const View& out, const View& a, std::vector<View> indices);
Step plan_scatter(std::string_view op, const View& out, const View& values,
                  std::vector<View> indices);
Step plan_softmax_loss(const View& losses, const View& grads, const View& logits,
                       const View& labels);
Step plan_random(const View& out, const View& key);

// In iteration i of `count`, the steps' buffer j is row i of parts[j]. The last is thread-local.
Step plan_loop(Index count, std::vector<View> parts, Index local_bytes, std::vector<Step> steps);

// These are not kernels, but run at once, on the host's memory.
void draw_uniform(const View& out, TwisterState&, double low, double high);
void draw_normal(const View& out, TwisterState&, double mean, double std);
void draw_integers(const View& out, TwisterState&, Index low, std::uint64_t range);
void draw_bernoulli(const View& out, TwisterState&, double p);
void draw_permutation(const View& out, TwisterState&);

}  // namespace needle
