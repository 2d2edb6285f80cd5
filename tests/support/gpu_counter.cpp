// Counts, on Linux, the work that a program's MLX graphs would give a Mac's GPU. It is preloaded
// into Perch and mlx-lm alike, and appends a line of JSON to $GPU_WORK_LOG for each event.
//
//   launches  Primitives that are evaluated, less those that only make a view. Norms, RoPE and
//             attention from mx.fast count as one, and a concatenation as one for each input.
//   drains    Times that the host waits for the work that it submitted last, which idles the GPU.
//   flops     Operations in matrix products, attention aside.
//
// It does not know when Metal falls back to unfused attention, and cannot see inside a custom
// primitive.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <unordered_set>

#include "mlx/fast.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"
#include "mlx/version.h"

namespace mlx::core {
namespace {

// Primitives that only describe a buffer anew.
const std::set<std::string> views = {"AsStrided", "Broadcast", "Copy",         "Depends",   "ExpandDims",
                                     "Flatten",   "Load",      "Reshape",      "Slice",     "Split",
                                     "Squeeze",   "Transpose", "StopGradient", "Unflatten", "View"};
const std::set<std::string> products = {"Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM"};

std::recursive_mutex lock;
// The CPU expands what Metal runs as one kernel: its last primitive takes the name, the others "".
std::map<std::weak_ptr<Primitive>, std::string, std::owner_less<>> expanded;
// What was submitted last, until somebody waits for it.
std::unordered_set<std::uintptr_t> newest;
thread_local int depth = 0;

struct Inside {
  Inside() { depth++; }
  ~Inside() { depth--; }
};

template <class Function>
Function original(Function ours) {
  Dl_info symbol;
  dladdr(reinterpret_cast<void*>(ours), &symbol);
  return reinterpret_cast<Function>(dlsym(RTLD_NEXT, symbol.dli_sname));
}

void record(const std::string& line) {
  static FILE* log = fopen(getenv("GPU_WORK_LOG"), "a");
  fprintf(log, "%s\n", line.c_str());
  fflush(log);
}

template <class Visit>
void walk(std::vector<array> todo, std::unordered_set<std::uintptr_t>& seen, Visit visit) {
  while (!todo.empty()) {
    array node = todo.back();
    todo.pop_back();
    if (!node.has_primitive() || node.status() != array::unscheduled || !seen.insert(node.id()).second) continue;
    for (auto& sibling : node.siblings()) seen.insert(sibling.id());
    visit(node);
    todo.insert(todo.end(), node.inputs().begin(), node.inputs().end());
  }
}

array fused(const char* name, array out, std::vector<std::optional<array>> inputs) {
  std::lock_guard held(lock);
  std::unordered_set<std::uintptr_t> seen;
  for (auto& input : inputs)
    if (input) seen.insert(input->id());
  walk({out}, seen, [&](array& node) { expanded[node.primitive_ptr()] = node.id() == out.id() ? name : ""; });
  return out;
}

void drain() {
  std::lock_guard held(lock);
  if (!newest.empty()) record(R"({"drains":1})");
  newest.clear();
}

void submit(const std::vector<array>& outputs) {
  std::lock_guard held(lock);
  std::map<std::string, long> counts;
  std::unordered_set<std::uintptr_t> seen;
  walk(outputs, seen, [&](array& node) {
    std::string name = node.primitive().name();
    if (auto found = expanded.find(node.primitive_ptr()); found != expanded.end()) name = found->second;
    if (name.empty() || views.count(name.substr(0, name.find(' ')))) return;
    if (products.count(name)) counts["flops"] += 2 * node.size() * node.inputs()[0].shape(-1);
    long launches = name == "Concatenate" ? node.inputs().size() : 1;
    counts["launches"] += launches;
    counts[name.starts_with("Compiled") ? "Compiled" : name] += launches;
  });
  if (seen.empty()) return;
  newest = std::move(seen);
  std::string line = R"({"submissions":1)";
  for (auto& [name, count] : counts) line += ",\"" + name + "\":" + std::to_string(count);
  record(line + "}");
  std::erase_if(expanded, [](auto& entry) { return entry.first.expired(); });
}

void wait_for(const array& node) {
  std::lock_guard held(lock);
  if (newest.count(node.id())) drain();
}

}  // namespace

void async_eval(std::vector<array> outputs) {
  static auto real = original(static_cast<void (*)(std::vector<array>)>(async_eval));
  if (!depth) submit(outputs);
  Inside inside;
  real(std::move(outputs));
}

void eval(std::vector<array> outputs) {
  static auto real = original(static_cast<void (*)(std::vector<array>)>(eval));
  if (!depth) {
    submit(outputs);
    for (auto& output : outputs) wait_for(output);
  }
  Inside inside;
  real(std::move(outputs));
}

void synchronize(Stream stream) {
  static auto real = original(static_cast<void (*)(Stream)>(synchronize));
  if (!depth) drain();
  real(stream);
}

void array::wait() {
  static auto real = reinterpret_cast<void (*)(array*)>(dlsym(RTLD_NEXT, "_ZN3mlx4core5array4waitEv"));
  if (!depth) wait_for(*this);
  real(this);
}

namespace fast {

using Maybe = std::optional<array>;

array rms_norm(const array& x, const Maybe& weight, float eps, StreamOrDevice s) {
  static auto real = original(rms_norm);
  return fused("RMSNorm", real(x, weight, eps, s), {x, weight});
}

array layer_norm(const array& x, const Maybe& weight, const Maybe& bias, float eps, StreamOrDevice s) {
  static auto real = original(layer_norm);
  return fused("LayerNorm", real(x, weight, bias, eps, s), {x, weight, bias});
}

// The form with a plain offset calls this one.
array rope(const array& x, int dims, bool traditional, std::optional<float> base, float scale, const array& offset,
           const Maybe& freqs, StreamOrDevice s) {
  using Rope = array (*)(const array&, int, bool, std::optional<float>, float, const array&, const Maybe&, StreamOrDevice);
  static auto real = original(static_cast<Rope>(rope));
  return fused("RoPE", real(x, dims, traditional, base, scale, offset, freqs, s), {x, offset, freqs});
}

#if MLX_VERSION_NUMERIC > 32002  // adds a window
#define WINDOW_PARAMETER int window,
#define WINDOW window,
#else
#define WINDOW_PARAMETER
#define WINDOW
#endif

array scaled_dot_product_attention(const array& q, const array& k, const array& v, const float scale, WINDOW_PARAMETER
                                   const std::string& mode, Maybe mask, const Maybe& sinks, bool force, StreamOrDevice s) {
  static auto real = original(scaled_dot_product_attention);
  return fused("Attention", real(q, k, v, scale, WINDOW mode, mask, sinks, force, s), {q, k, v, mask, sinks});
}

}  // namespace fast
}  // namespace mlx::core
