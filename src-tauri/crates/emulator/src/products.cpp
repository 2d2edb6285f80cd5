// Metal sums half-precision products in float32. The CPU back end sums quantized ones in the half
// type, which is 30 times less exact, and cannot gather dense ones at all.

#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

using namespace mlx::core;

namespace {

// Runs a product on float32 copies of its inputs, and still counts as that one primitive.
class InFloat32 : public Primitive {
 public:
  explicit InFloat32(const array& product)
      : Primitive(product.primitive().stream()), product_(product.primitive_ptr()) {
    const array wide = astype(product, float32, stream());
    widen_ = wide.primitive_ptr();
    narrow_ = astype(wide, product.dtype(), stream()).primitive_ptr();
  }

  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs) override {
    std::vector<array> wide;
    for (auto& input : inputs) {
      wide.push_back(input.dtype() == outputs[0].dtype() ? run(*widen_, {input}, input.shape()) : input);
    }
    narrow_->eval_cpu({run(*product_, wide, outputs[0].shape())}, outputs);
  }

  void eval_gpu(const std::vector<array>&, std::vector<array>&) override {
    throw std::runtime_error("an emulated product was put on a GPU stream");
  }

  const char* name() const override {
    return product_->name();
  }

 private:
  array run(Primitive& step, const std::vector<array>& inputs, const Shape& shape) {
    std::vector<array> result{array(shape, float32, nullptr, {})};
    step.eval_cpu(inputs, result);
    cpu::get_command_encoder(stream()).add_temporary(result[0]);
    return result[0];
  }

  std::shared_ptr<Primitive> product_, widen_, narrow_;
};

} // namespace

extern "C" bool perch_sum_in_float32(array* product) noexcept {
  try {
    *product = array(product->shape(), product->dtype(), std::make_shared<InFloat32>(*product), product->inputs());
    return true;
  } catch (...) {
    return false;
  }
}
