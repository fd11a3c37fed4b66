// The update rules, and the hyperparameters that they read afresh on each step.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace crosslane::optimizer {

enum class Rule : uint8_t { kSgd, kAdam, kRmsprop, kAdagrad };

/// A rule keeps up to three tensors for a parameter, shaped like it.
///
///     SGD       momentum_buffer
///     Adam      exp_avg           exp_avg_sq        max_exp_avg_sq
///     RMSprop   square_avg        momentum_buffer   grad_avg
///     Adagrad   sum
constexpr size_t kStateSlots = 3;

/// Flags are 0 or 1, so that a host can pass all of these as one list.
struct Options {
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  double dampening = 0;
  double alpha = 0;
  double eps = 0;
  double lr_decay = 0;
  double nesterov = 0;
  double maximize = 0;
  double amsgrad = 0;
  double centered = 0;
  double decoupled_weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
};

struct NamedOption {
  std::string_view name;
  double Options::* field;
};

constexpr std::array<NamedOption, 14> kOptions{{
    {"lr", &Options::lr},
    {"weight_decay", &Options::weight_decay},
    {"momentum", &Options::momentum},
    {"dampening", &Options::dampening},
    {"alpha", &Options::alpha},
    {"eps", &Options::eps},
    {"lr_decay", &Options::lr_decay},
    {"nesterov", &Options::nesterov},
    {"maximize", &Options::maximize},
    {"amsgrad", &Options::amsgrad},
    {"centered", &Options::centered},
    {"decoupled_weight_decay", &Options::decoupled_weight_decay},
    {"beta1", &Options::beta1},
    {"beta2", &Options::beta2},
}};

constexpr std::array<bool, kStateSlots> slots_in_use(Rule rule, const Options& options) {
  switch (rule) {
    case Rule::kSgd:
      return {options.momentum != 0, false, false};
    case Rule::kAdam:
      return {true, true, options.amsgrad != 0};
    case Rule::kRmsprop:
      return {true, options.momentum > 0, options.centered != 0};
    default:
      return {true, false, false};
  }
}

constexpr bool counts_steps(Rule rule) {
  return rule != Rule::kSgd;
}

}  // namespace crosslane::optimizer
