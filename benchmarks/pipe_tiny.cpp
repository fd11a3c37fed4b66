// The C++ stages of the pipe-tiny workload. It takes a training step for each line on its standard
// input, and answers with the loss and the gradients of the first and last bias.

#include <ATen/Parallel.h>
#include <crosslane/pipeline.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <iostream>
#include <string>
#include <vector>

namespace {

void serve(int64_t width, int64_t rows, const crosslane::PipelineOptions& options) {
  at::set_num_threads(1);
  // The same draws as the Python contenders make, in the same order.
  torch::manual_seed(0);
  std::vector<crosslane::Stage> stages;
  stages.reserve(options.devices.size());
  while (stages.size() < options.devices.size()) {
    torch::nn::Linear layer(width, width);
    stages.emplace_back(layer, [layer](const std::vector<at::Tensor>& inputs) mutable {
      return std::vector<at::Tensor>{layer(inputs[0])};
    });
  }
  const at::Tensor input = at::randn({rows, width}).to(options.devices.front().device());
  const at::Tensor target = at::randn({rows, width}).to(options.devices.back().device());

  const crosslane::Pipeline pipe(stages, options);
  const std::vector<at::Tensor> parameters = pipe.parameters();
  const auto loss_fn = [](const at::Tensor& output, const at::Tensor& wanted) {
    return at::mse_loss(output, wanted);
  };
  for (std::string line; std::getline(std::cin, line);) {
    for (const at::Tensor& parameter : parameters) {
      parameter.mutable_grad().reset();
    }
    const at::Tensor loss = pipe.train_step({input}, target, loss_fn);
    const at::Tensor results =
        at::cat({loss.view(1), parameters[1].grad(), parameters.back().grad()}).cpu();
    std::cout.write(static_cast<const char*>(results.const_data_ptr()),
                    static_cast<std::streamsize>(results.nbytes()));
    std::cout.flush();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 5) {
    std::cerr << "usage: pipe_tiny WIDTH ROWS CHUNKS CHECKPOINT LANE...\n";
    return 2;
  }
  serve(std::stol(arguments[0]), std::stol(arguments[1]),
        {.devices = std::vector<crosslane::Lane>(arguments.begin() + 4, arguments.end()),
         .chunks = std::stol(arguments[2]),
         .checkpoint = arguments[3]});
  return 0;
} catch (const std::exception& error) {
  std::cerr << "pipe_tiny: " << error.what() << '\n';
  return 1;
}
