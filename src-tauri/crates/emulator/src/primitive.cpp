// The CPU's counterpart of MLX's CustomKernel: one lazy primitive for one launch.

#include <array>
#include <cstring>

#include "mlx/allocator.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

using namespace mlx::core;

// `data` and `shapes` list the inputs and then the outputs. `threads` is the grid and the threadgroup.
using Entry = void (*)(void* const* data, const int* const* shapes, const int* threads);

namespace {

struct Argument {
  char* data;
  Shape shape;
  Strides strides;
  size_t size, item_size;
  bool is_dense;

  explicit Argument(const array& source)
      : data(const_cast<char*>(source.data<char>())), shape(source.shape()), strides(source.strides()),
        size(source.size()), item_size(source.itemsize()), is_dense(source.flags().row_contiguous) {}

  // What `ensure_row_contiguous` does on Metal.
  std::vector<char> dense_copy() const {
    std::vector<char> copy(size * item_size);
    for (size_t index = 0; index < size; ++index) {
      int64_t offset = 0;
      for (size_t axis = shape.size(), rest = index; axis-- > 0; rest /= shape[axis]) {
        offset += int64_t(rest % shape[axis]) * strides[axis];
      }
      std::memcpy(&copy[index * item_size], data + offset * int64_t(item_size), item_size);
    }
    return copy;
  }
};

class Launch : public Primitive {
 public:
  Launch(Stream stream, Entry entry, std::array<int, 6> threads)
      : Primitive(stream), entry_(entry), threads_(threads) {}

  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs) override {
    std::vector<Argument> arguments(inputs.begin(), inputs.end());
    for (auto& output : outputs) {
      output.set_data(allocator::malloc(output.nbytes()));
      arguments.emplace_back(output);
    }
    auto run = [arguments, first_output = inputs.size(), entry = entry_, threads = threads_] {
      std::vector<std::vector<char>> copies;
      std::vector<void*> data;
      std::vector<const int*> shapes;
      for (auto& argument : arguments) {
        // All ones is a NaN in every float type, so an element that the kernel skips shows up.
        if (data.size() >= first_output) std::memset(argument.data, 0xff, argument.size * argument.item_size);
        data.push_back(argument.is_dense ? argument.data : copies.emplace_back(argument.dense_copy()).data());
        shapes.push_back(argument.shape.data());
      }
      entry(data.data(), shapes.data(), threads.data());
    };
    cpu::get_command_encoder(stream()).dispatch(std::move(run));
  }

  void eval_gpu(const std::vector<array>&, std::vector<array>&) override {
    throw std::runtime_error("an emulated kernel was put on a GPU stream");
  }

  const char* name() const override {
    return "CustomKernel";
  }

 private:
  Entry entry_;
  std::array<int, 6> threads_;
};

} // namespace

// Handles are mlx-c's: pointers to arrays and streams. Each output is replaced by a result of its
// shape and type.
extern "C" bool perch_emulate(
    Entry entry, const std::array<int, 6>* threads, const Stream* stream,
    const array* const* inputs, size_t input_count, array* const* outputs, size_t output_count) noexcept {
  try {
    std::vector<array> sources;
    std::vector<Shape> shapes;
    std::vector<Dtype> types;
    for (size_t index = 0; index < input_count; ++index) sources.push_back(*inputs[index]);
    for (size_t index = 0; index < output_count; ++index) {
      shapes.push_back(outputs[index]->shape());
      types.push_back(outputs[index]->dtype());
    }
    auto results = array::make_arrays(shapes, types, std::make_shared<Launch>(*stream, entry, *threads), sources);
    for (size_t index = 0; index < output_count; ++index) *outputs[index] = results[index];
    return true;
  } catch (...) {
    return false;
  }
}
