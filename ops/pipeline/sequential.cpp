#include <crosslane/pipeline.h>
#include <torch/nn/modules/container/sequential.h>

#include <numeric>

namespace crosslane {
namespace {

std::vector<Stage> stages_of(const torch::nn::Sequential& model,
                             const std::vector<int64_t>& balance) {
  TORCH_CHECK_VALUE(std::ranges::all_of(balance, [](int64_t size) { return size > 0; }),
                    "crosslane.Pipeline: balance must give each stage at least 1 layer");
  const int64_t total = std::accumulate(balance.begin(), balance.end(), int64_t{0});
  TORCH_CHECK_VALUE(std::cmp_equal(total, model->size()), "crosslane.Pipeline: balance adds up to ",
                    total, " but the module has ", model->size(), " layers");
  auto layer = model->begin();
  std::vector<Stage> stages;
  for (const int64_t size : balance) {
    torch::nn::Sequential layers;
    for (const auto end = layer + size; layer != end; ++layer) {
      layers->push_back(*layer);
    }
    stages.emplace_back(layers);
  }
  return stages;
}

}  // namespace

Pipeline::Pipeline(const torch::nn::Sequential& model, const std::vector<int64_t>& balance,
                   const PipelineOptions& options)
    : Pipeline(stages_of(model, balance), options) {}

}  // namespace crosslane
