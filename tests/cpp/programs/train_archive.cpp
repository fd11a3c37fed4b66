// Trains a TorchScript archive with no Python in the process. It names nothing of crosslane's:
// linking the library is all that the archive's ops and classes need.
//
// BATCH is a tuple of the model's arguments, from torch.save. RESULT gets a tuple for each step of
// SGD on the mean squared output: the output, and then the gradient of each parameter.

#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/optim/sgd.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

namespace {

std::vector<c10::IValue> read_batch(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  return torch::jit::pickle_load(bytes).toTupleRef().elements().vec();
}

void write_result(const std::string& path, const c10::IValue& result) {
  const std::vector<char> bytes = torch::jit::pickle_save(result);
  std::ofstream file(path, std::ios::binary);
  file.write(bytes.data(), std::ssize(bytes));
  TORCH_CHECK(file.flush(), "cannot write ", path);
}

c10::IValue train(torch::jit::Module model, const std::vector<c10::IValue>& batch, int steps,
                  double learning_rate) {
  std::vector<at::Tensor> parameters;
  for (const at::Tensor& parameter : model.parameters()) {
    parameters.push_back(parameter);
  }
  torch::optim::SGD optimizer(parameters, learning_rate);

  std::vector<c10::IValue> history;
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    const at::Tensor output = model.forward(batch).toTensor();
    output.square().mean().backward();
    std::vector<c10::IValue> record{output.detach().clone()};
    for (const at::Tensor& parameter : parameters) {
      const at::Tensor& grad = parameter.grad();
      record.push_back(grad.defined() ? c10::IValue(grad.clone()) : c10::IValue());
    }
    history.emplace_back(c10::ivalue::Tuple::create(std::move(record)));
    optimizer.step();
  }
  return c10::ivalue::Tuple::create(std::move(history));
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() != 5) {
    std::cerr << "usage: train_archive MODEL BATCH RESULT STEPS LEARNING_RATE\n";
    return 2;
  }
  write_result(arguments[2], train(torch::jit::load(arguments[0]), read_batch(arguments[1]),
                                   std::stoi(arguments[3]), std::stod(arguments[4])));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train_archive: " << error.what() << '\n';
  return 1;
}
