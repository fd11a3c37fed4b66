#include "optimizer/libtorch_state.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace crosslane::optimizer {
namespace {

namespace optim = torch::optim;

double flag(bool on) {
  return on ? 1 : 0;
}

Options read(const optim::SGDOptions& given) {
  return {.lr = given.lr(),
          .weight_decay = given.weight_decay(),
          .momentum = given.momentum(),
          .dampening = given.dampening(),
          .nesterov = flag(given.nesterov())};
}

template <typename AdamOptions>
Options read(const AdamOptions& given) {
  return {.lr = given.lr(),
          .weight_decay = given.weight_decay(),
          .eps = given.eps(),
          .amsgrad = flag(given.amsgrad()),
          .decoupled_weight_decay = flag(std::is_same_v<AdamOptions, optim::AdamWOptions>),
          .beta1 = std::get<0>(given.betas()),
          .beta2 = std::get<1>(given.betas())};
}

Options read(const optim::RMSpropOptions& given) {
  return {.lr = given.lr(),
          .weight_decay = given.weight_decay(),
          .momentum = given.momentum(),
          .alpha = given.alpha(),
          .eps = given.eps(),
          .centered = flag(given.centered())};
}

Options read(const optim::AdagradOptions& given) {
  return {.lr = given.lr(),
          .weight_decay = given.weight_decay(),
          .eps = given.eps(),
          .lr_decay = given.lr_decay()};
}

StateFields fields_of(optim::SGDParamState& state) {
  return {{&state.momentum_buffer()}};
}

template <typename AdamState>
StateFields fields_of(AdamState& state) {
  return {{&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()}, &state.step()};
}

StateFields fields_of(optim::RMSpropParamState& state) {
  return {{&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()}, &state.step()};
}

StateFields fields_of(optim::AdagradParamState& state) {
  return {{&state.sum()}, &state.step()};
}

template <Rule kRule, typename ClassOptions, typename ClassState>
const LibtorchClass* describe() {
  static const LibtorchClass description{
      kRule,
      [](const optim::OptimizerOptions& given) {
        return read(dynamic_cast<const ClassOptions&>(given));
      },
      []() -> std::unique_ptr<optim::OptimizerParamState> {
        return std::make_unique<ClassState>();
      },
      [](optim::OptimizerParamState& state) { return fields_of(static_cast<ClassState&>(state)); }};
  return &description;
}

}  // namespace

const LibtorchClass* LibtorchClass::of(const optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  if (type == typeid(optim::SGD)) {
    return describe<Rule::kSgd, optim::SGDOptions, optim::SGDParamState>();
  }
  if (type == typeid(optim::Adam)) {
    return describe<Rule::kAdam, optim::AdamOptions, optim::AdamParamState>();
  }
  if (type == typeid(optim::AdamW)) {
    return describe<Rule::kAdam, optim::AdamWOptions, optim::AdamWParamState>();
  }
  if (type == typeid(optim::RMSprop)) {
    return describe<Rule::kRmsprop, optim::RMSpropOptions, optim::RMSpropParamState>();
  }
  if (type == typeid(optim::Adagrad)) {
    return describe<Rule::kAdagrad, optim::AdagradOptions, optim::AdagradParamState>();
  }
  return nullptr;
}

double initial_sum(const optim::OptimizerOptions& options) {
  const auto* adagrad = dynamic_cast<const optim::AdagradOptions*>(&options);
  return adagrad != nullptr ? adagrad->initial_accumulator_value() : 0;
}

}  // namespace crosslane::optimizer
