// Prints the sum of a TorchScript model's output for a 5 x 4 tensor of ones. It names nothing of
// crosslane's: linking the library is all that the archive's ops need.

#include <ATen/ops/ones.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 2, "usage: load_archive MODEL");
  torch::jit::Module model = torch::jit::load(argv[1]);
  std::cout << model.forward({at::ones({5, 4})}).toTensor().sum().item<double>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "load_archive: " << error.what() << '\n';
  return 1;
}
