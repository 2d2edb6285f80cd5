// As much of the Metal Shading Language as Perch's kernels use, in C++20.
//
// Each thread is a coroutine. The 32 threads of a SIMD group run in turn up to their next SIMD
// function, and then exchange values. Reading a lane that has ended, or that waits at another line,
// gives NaN, where a GPU would give garbage.

#include <coroutine>

using uint = unsigned;
using float16_t = _Float16;

struct uint3 {
  uint x, y, z;
};

// As in Metal, a conversion from float has to be explicit.
struct bfloat16_t {
  unsigned short bits;

  bfloat16_t() = default;
  explicit bfloat16_t(float value) {
    const uint wide = __builtin_bit_cast(uint, value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint(bits) << 16); }
};

namespace metal {
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
namespace precise {
inline float exp(float x) { return __builtin_expf(x); }
inline float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
} // namespace precise
} // namespace metal

namespace simt {

constexpr uint LANES = 32;

struct Thread {
  struct promise_type {
    Thread get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
    std::suspend_always initial_suspend() { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { __builtin_abort(); }
  };
  std::coroutine_handle<> handle;
};

// The value that a lane passed to a SIMD function, and the source line of the call. Line 0 marks a
// lane that has ended.
struct Offer {
  float value;
  int line;
};

// MLX runs a stream's work on one thread, and the engine has one stream.
static thread_local struct {
  Offer offered[LANES], shown[LANES];
  uint lane;
} group;

struct Exchange {
  Offer own;

  bool await_ready() { return false; }
  void await_suspend(std::coroutine_handle<>) { group.offered[group.lane] = own; }
  float read(uint lane) { return group.shown[lane].line == own.line ? group.shown[lane].value : __builtin_nanf(""); }
};

struct ShuffleXor : Exchange {
  uint mask;

  float await_resume() { return read(group.lane ^ mask); }
};

struct Sum : Exchange {
  float await_resume() {
    float total = 0.0f;
    for (uint lane = 0; lane < LANES; ++lane) total += group.shown[lane].line ? read(lane) : 0.0f;
    return total;
  }
};

inline void run_in_lockstep(Thread* threads, uint count) {
  for (bool is_running = true; is_running;) {
    is_running = false;
    for (group.lane = 0; group.lane < LANES; ++group.lane) {
      group.offered[group.lane].line = 0;
      if (group.lane < count && !threads[group.lane].handle.done()) threads[group.lane].handle.resume();
      is_running |= group.offered[group.lane].line != 0;
    }
    __builtin_memcpy(group.shown, group.offered, sizeof group.shown);
  }
  for (uint lane = 0; lane < count; ++lane) threads[lane].handle.destroy();
}

// Like `dispatchThreads`: threadgroups at the grid's edges are cut short, and each is dealt into
// SIMD groups with x counting fastest.
template <class Start> void dispatch(const int* sizes, Start start) {
  const uint3 grid{uint(sizes[0]), uint(sizes[1]), uint(sizes[2])};
  const uint3 whole{uint(sizes[3]), uint(sizes[4]), uint(sizes[5])};
  const auto cut = [](uint size, uint left) { return size < left ? size : left; };
  for (uint z = 0; z < grid.z; z += whole.z)
    for (uint y = 0; y < grid.y; y += whole.y)
      for (uint x = 0; x < grid.x; x += whole.x) {
        const uint3 size{cut(whole.x, grid.x - x), cut(whole.y, grid.y - y), cut(whole.z, grid.z - z)};
        const uint count = size.x * size.y * size.z;
        Thread threads[LANES];
        for (uint index = 0; index < count; ++index) {
          threads[index % LANES] = start(uint3{x + index % size.x, y + index / size.x % size.y, z + index / size.x / size.y});
          if (index % LANES == LANES - 1 || index == count - 1) run_in_lockstep(threads, index % LANES + 1);
        }
      }
}

} // namespace simt

#define device
#define simd_sum(value) (co_await simt::Sum{{{value, __LINE__}}})
#define simd_shuffle_xor(value, mask) (co_await simt::ShuffleXor{{{value, __LINE__}}, mask})
