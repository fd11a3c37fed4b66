// The C++ contenders of the adamw-small workload. It takes an AdamW step for each line on its
// standard input, and answers with the last parameter.

#include <ATen/Parallel.h>
#include <crosslane/optimizer.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <iostream>
#include <string>
#include <vector>

namespace {

void serve(bool is_captured, size_t count, int64_t size, c10::Device device) {
  at::set_num_threads(1);
  // The same draws as the Python contenders make, in the same order.
  torch::manual_seed(0);
  std::vector<at::Tensor> params(count);
  for (at::Tensor& param : params) {
    param = torch::zeros({size}, device).requires_grad_();
    param.mutable_grad() = torch::randn({size}).to(device);
  }
  torch::optim::AdamW stock(params);
  auto captured = crosslane::capture_optimizer(stock);

  for (std::string line; std::getline(std::cin, line);) {
    if (is_captured) {
      captured.step();
    } else {
      stock.step();
    }
    const at::Tensor last = params.back().cpu();
    std::cout.write(static_cast<const char*>(last.const_data_ptr()),
                    static_cast<std::streamsize>(last.nbytes()));
    std::cout.flush();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 4) {
    std::cerr << "usage: adamw_libtorch captured|stock COUNT SIZE DEVICE\n";
    return 2;
  }
  serve(arguments[0] == "captured", std::stoul(arguments[1]), std::stol(arguments[2]),
        c10::Device(arguments[3]));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "adamw_libtorch: " << error.what() << '\n';
  return 1;
}
