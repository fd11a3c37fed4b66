#include <crosslane/pipeline.h>
#include <torch/csrc/jit/api/module.h>

namespace crosslane {
namespace {

at::Tensor as_tensor(const c10::IValue& value) {
  TORCH_CHECK_TYPE(value.isTensor() || value.isNone(), "crosslane.Pipeline: a TorchScript stage ",
                   "returned a ", value.tagKind(), "; return a tensor, or a tuple of tensors");
  return value.isNone() ? at::Tensor() : value.toTensor();
}

}  // namespace

Stage::Stage(const torch::jit::Module& module) {
  function_ = [script = module](const std::vector<at::Tensor>& inputs) mutable {
    const c10::IValue result = script.forward(c10::fmap(inputs, [](const at::Tensor& input) {
      return input.defined() ? c10::IValue(input) : c10::IValue();
    }));
    return result.isTuple() ? c10::fmap(result.toTupleRef().elements(), as_tensor)
                            : std::vector{as_tensor(result)};
  };
  parameters_ = [module] {
    std::vector<at::Tensor> all;
    for (const at::Tensor& parameter : module.parameters()) {
      all.push_back(parameter);
    }
    return all;
  };
  buffers_ = [module] {
    NamedTensors all;
    for (const auto& buffer : module.named_buffers()) {
      all.emplace_back(buffer.name, buffer.value);
    }
    return all;
  };
}

}  // namespace crosslane
