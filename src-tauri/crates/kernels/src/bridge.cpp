// One MLX primitive that calls back into Rust, so that a kernel is as lazy as any other operation.

#include "mlx/allocator.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

using namespace mlx::core;

// `ArrayView` and `Extent` in bridge.rs.
constexpr int RANK = 4;
struct ArrayView {
  const void* data;
  int64_t shape[RANK];
  int64_t strides[RANK];
};
struct Extent {
  const int* sizes;
  size_t rank;
};
using Run = void (*)(const void* kernel, const ArrayView* arrays, size_t count);

namespace {

// Axes of size one are added in front.
ArrayView view(const array& source) {
  ArrayView result{source.size() ? source.data<char>() : nullptr, {1, 1, 1, 1}, {0, 0, 0, 1}};
  for (size_t axis = 0, first = RANK - source.ndim(); axis < source.ndim(); ++axis) {
    result.shape[first + axis] = source.shape(axis);
    result.strides[first + axis] = source.strides(axis);
  }
  return result;
}

class Deferred : public Primitive {
 public:
  Deferred(Stream stream, std::shared_ptr<void> kernel, Run run)
      : Primitive(stream), kernel_(std::move(kernel)), run_(run) {}

  // MLX keeps the buffers of the inputs and outputs until the stream has passed this task.
  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs) override {
    std::vector<ArrayView> arrays;
    arrays.reserve(outputs.size() + inputs.size());
    for (auto& output : outputs) {
      output.set_data(allocator::malloc(output.nbytes()));
      arrays.push_back(view(output));
    }
    for (auto& input : inputs) {
      arrays.push_back(view(input));
    }
    cpu::get_command_encoder(stream()).dispatch([arrays = std::move(arrays), kernel = kernel_, run = run_] {
      run(kernel.get(), arrays.data(), arrays.size());
    });
  }

  void eval_gpu(const std::vector<array>&, std::vector<array>&) override {
    throw std::runtime_error("a CPU kernel was put on a GPU stream");
  }

  const char* name() const override {
    return "Kernel";
  }

 private:
  std::shared_ptr<void> kernel_;
  Run run_;
};

} // namespace

// Handles are those of mlx-c: pointers to arrays and streams. The kernel is released in any case.
extern "C" bool perch_defer(
    array** outputs, const Extent* extents, size_t output_count,
    const array* const* inputs, size_t input_count,
    const Stream* stream, void* kernel, Run run, void (*release)(void*)) noexcept {
  try {
    std::shared_ptr<void> owned(kernel, release);
    std::vector<Shape> shapes;
    for (size_t index = 0; index < output_count; ++index) {
      shapes.emplace_back(extents[index].sizes, extents[index].sizes + extents[index].rank);
    }
    std::vector<array> sources;
    for (size_t index = 0; index < input_count; ++index) {
      sources.push_back(*inputs[index]);
    }
    auto primitive = std::make_shared<Deferred>(*stream, std::move(owned), run);
    auto results = array::make_arrays(
        std::move(shapes), std::vector<Dtype>(output_count, float32), primitive, sources);
    for (size_t index = 0; index < output_count; ++index) {
      outputs[index] = new array(std::move(results[index]));
    }
    return true;
  } catch (...) {
    return false;
  }
}
