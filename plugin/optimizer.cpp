// The plan, for the Python front.
#include <torch/custom_class.h>

#include "optimizer/clipping.h"
#include "optimizer/plan.h"
#include "plugin/script_values.h"

namespace crosslane::plugin {
namespace {

using optimizer::kOptions;
using optimizer::kStateSlots;
using Tensors = std::vector<at::Tensor>;

optimizer::Rule rule_numbered(int64_t number) {
  TORCH_CHECK_VALUE(number >= 0 && number <= static_cast<int64_t>(optimizer::Rule::kAdagrad),
                    "crosslane.capture_optimizer: there is no rule ", number);
  return static_cast<optimizer::Rule>(number);
}

struct PythonPlan : torch::CustomClassHolder {
  PythonPlan(int64_t rule, const std::vector<Tensors>& groups)
      : plan(rule_numbered(rule), groups) {}

  optimizer::Plan plan;
};

using PlanPtr = c10::intrusive_ptr<PythonPlan>;

/// `tensors` holds each parameter's slots and then its step counter.
void set_states(const PlanPtr& self, const std::vector<int64_t>& parameters,
                const std::vector<MaybeTensor>& tensors, bool first_momentum) {
  TORCH_CHECK_VALUE(tensors.size() == parameters.size() * (kStateSlots + 1),
                    "crosslane.capture_optimizer: got ", tensors.size(), " state tensors for ",
                    parameters.size(), " parameters");
  size_t next = 0;
  for (const int64_t parameter : parameters) {
    optimizer::ParameterState state{.first_momentum = first_momentum};
    for (size_t slot = 0; slot < kStateSlots; ++slot) {
      state.slots[slot] = or_undefined(tensors.at(next++));
    }
    state.step = or_undefined(tensors.at(next++));
    self->plan.set_state(parameter, state);
  }
}

/// `options` holds each group's, in the order of `option_names`.
std::tuple<int64_t, std::string, std::vector<int64_t>, MaybeTensor> step(
    const PlanPtr& self, const std::vector<double>& options, const std::vector<MaybeTensor>& lrs,
    std::optional<double> max_grad_norm, MaybeTensor grad_scale, MaybeTensor found_inf) {
  TORCH_CHECK_VALUE(options.size() == lrs.size() * kOptions.size(),
                    "crosslane.capture_optimizer: got ", options.size(), " options for ",
                    lrs.size(), " groups");
  optimizer::StepSettings settings{
      {}, max_grad_norm, or_undefined(std::move(grad_scale)), or_undefined(std::move(found_inf))};
  size_t next = 0;
  for (const MaybeTensor& lr : lrs) {
    optimizer::Group& group = settings.groups.emplace_back();
    group.lr = or_undefined(lr);
    for (const optimizer::NamedOption& option : kOptions) {
      group.options.*option.field = options.at(next++);
    }
  }
  optimizer::Outcome outcome = self->plan.step(settings);
  return {static_cast<int64_t>(outcome.kind), std::move(outcome.reason), std::move(outcome.lacking),
          or_none(std::move(outcome.grad_norm))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(crosslane, m) {
  m.class_<PythonPlan>("_OptimizerPlan")
      .def(torch::init<int64_t, std::vector<Tensors>>())
      .def("set_states", &set_states)
      .def("step", &step)
      .def_static("option_names",
                  [] {
                    return c10::fmap(kOptions, [](const optimizer::NamedOption& option) {
                      return std::string(option.name);
                    });
                  })
      .def_static("clip", [](const Tensors& params, double max_norm, MaybeTensor grad_scale) {
        return optimizer::clip_gradients(params, max_norm, or_undefined(std::move(grad_scale)));
      });
}

}  // namespace crosslane::plugin
