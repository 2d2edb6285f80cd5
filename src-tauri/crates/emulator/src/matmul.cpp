// Metal accumulates half-precision matmuls in float32. The CPU back end accumulates quantized ones
// in half precision, with 30 times the error, and has no half-precision gather_mm at all.

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

using namespace mlx::core;

namespace {

// Runs a matmul on float32 copies of its inputs. In the graph it is still one primitive.
class InFloat32 : public Primitive {
 public:
  explicit InFloat32(const array& matmul)
      : Primitive(matmul.primitive().stream()), matmul_(matmul.primitive_ptr()) {
    const array wide = astype(matmul, float32, stream());
    widen_ = wide.primitive_ptr();
    narrow_ = astype(wide, matmul.dtype(), stream()).primitive_ptr();
  }

  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs) override {
    std::vector<array> wide;
    for (auto& input : inputs) {
      wide.push_back(input.dtype() == outputs[0].dtype() ? run(*widen_, {input}, input.shape()) : input);
    }
    narrow_->eval_cpu({run(*matmul_, wide, outputs[0].shape())}, outputs);
  }

  void eval_gpu(const std::vector<array>&, std::vector<array>&) override {
    throw std::runtime_error("an emulated matmul was put on a GPU stream");
  }

  const char* name() const override {
    return matmul_->name();
  }

 private:
  array run(Primitive& step, const std::vector<array>& inputs, const Shape& shape) {
    std::vector<array> result{array(shape, float32, nullptr, {})};
    step.eval_cpu(inputs, result);
    cpu::get_command_encoder(stream()).add_temporary(result[0]);
    return result[0];
  }

  std::shared_ptr<Primitive> matmul_, widen_, narrow_;
};

} // namespace

extern "C" bool perch_sum_in_float32(array* matmul) noexcept {
  try {
    *matmul = array(matmul->shape(), matmul->dtype(), std::make_shared<InFloat32>(*matmul), matmul->inputs());
    return true;
  } catch (...) {
    return false;
  }
}
