#include "map/vmap_limits.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "core/costs.h"
#include "core/dispatch.h"
#include "core/torch_private.h"
#include "graph/program.h"

namespace crosslane::mapping {

bool makes_temporary(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::zeros" || name == "aten::ones" || name == "aten::full" ||
         name == "aten::empty" || name == "aten::eye" || name == "aten::clone" ||
         name.starts_with("aten::lift_fresh") || name.starts_with("aten::new_") ||
         name.ends_with("_like");
}

bool writes_slices_to_shared(const functorch::VmapLayer& layer, const c10::OperatorHandle& op,
                             c10::ArrayRef<c10::IValue> arguments) {
  if (arguments.empty() || !arguments[0].isTensor() ||
      !op.schema().is_mutable({c10::SchemaArgType::input, 0}) ||
      layer.is_sliced(arguments[0].toTensor())) {
    return false;
  }
  bool differs_by_slice = op.hasTag(at::Tag::nondeterministic_seeded);
  graph::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    differs_by_slice = differs_by_slice || (tensor.defined() && layer.is_sliced(tensor));
  });
  return differs_by_slice;
}

const char* fault_of_vmap(const functorch::VmapLayer& layer, const c10::OperatorHandle& op,
                          c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::roll" && arguments[0].toTensor().dim() == 0) {
    return "vmap would mix the slices";
  }
  if (schema.name() == "aten::flip" && arguments[0].toTensor().dim() == 0) {
    return "vmap would look for a dimension in a 0-dim slice";
  }
  const auto is_sliced = [&](size_t index) {
    return arguments[index].isTensor() && layer.is_sliced(arguments[index].toTensor());
  };
  if (schema.name() == "aten::embedding" && is_sliced(0) && arguments[2].toSymInt() != -1) {
    return "vmap would leave out the padding of only one slice";
  }
  if (schema.name() == "aten::select_scatter" && arguments[1].toTensor().is_floating_point()) {
    return "vmap would repeat the source's gradient";
  }
  if (schema.name().starts_with("aten::index_fill") && !is_sliced(0) && is_sliced(3)) {
    return "vmap would fill all slices with one value";
  }
  if (schema.name().starts_with("aten::index_fill") && arguments[3].isTensor() && is_traced()) {
    return "the sizes in its backward would depend on values";
  }
  if (schema.name() == "aten::as_strided" && is_sliced(0)) {
    return "vmap would share the gradient among slices that overlap";
  }
  if (is_among(schema.name(), {"aten::clamp", "aten::clip"}) && !is_sliced(0) &&
      arguments[1].isTensor() && arguments[2].isTensor() && is_sliced(1) != is_sliced(2)) {
    return "in torch 2.11, its gradient cannot broadcast one bound alone";
  }
  if (schema.name().starts_with("aten::embedding")) {
    const auto scales = schema.argumentIndexWithName("scale_grad_by_freq");
    if (scales && arguments[*scales].toBool()) {
      return "vmap would count the indices of all slices";
    }
  }
  bool sums_wider = false;
  graph::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    sums_wider =
        sums_wider || (tensor.defined() && !layer.is_sliced(tensor) && at::GradMode::is_enabled() &&
                       torch_private::autograd_meta(tensor) != nullptr && tensor.requires_grad() &&
                       tensor.is_leaf() &&
                       tensor.grad_dtype().value_or(tensor.scalar_type()) != tensor.scalar_type());
  });
  return sums_wider ? "vmap would not sum the slices' gradients in grad_dtype" : nullptr;
}

bool picks_among_ties(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  return arguments.size() == 1 && at::GradMode::is_enabled() &&
         is_among(op.schema().name(),
                  {"aten::max", "aten::min", "aten::median", "aten::nanmedian"}) &&
         arguments[0].toTensor().is_floating_point();
}

at::Tensor shared_among_ties(const at::Tensor& picked, const at::Tensor& input) {
  const at::Tensor value = picked.detach();
  const at::Tensor ties = (input == value) | (input.isnan() & value.isnan());
  // The mean of the ties is exact where they are zeros, infinities or NaNs. Subtracting a zero,
  // unlike adding one, keeps the sign of another.
  const at::Tensor offset = value.nan_to_num(0, 0, 0);
  const at::Tensor total =
      at::where(ties, offset - input, 0).sum(at::toOpMathType(input.scalar_type()));
  return offset - (total / ties.sum().clamp_min(1)).to(input.scalar_type());
}

std::optional<c10::ScalarType> dtype_that_must_not_win(const functorch::VmapLayer& layer,
                                                       const c10::OperatorHandle& op,
                                                       c10::ArrayRef<c10::IValue> arguments) {
  if (!op.hasTag(at::Tag::pointwise)) {
    return std::nullopt;
  }
  torch_private::ResultTypeState in_loop;
  std::optional<c10::ScalarType> of_slices;
  graph::for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    in_loop = torch_private::update_result_type_state(tensor, in_loop);
    if (tensor.defined() && tensor.dim() == 0 && layer.is_sliced(tensor)) {
      of_slices = c10::promoteTypes(of_slices.value_or(at::kBool), tensor.scalar_type());
    }
  });
  if (!of_slices) {
    return std::nullopt;
  }
  const c10::ScalarType right = torch_private::result_type(in_loop);
  const c10::ScalarType batched = c10::promoteTypes(right, *of_slices);
  return batched == right ? std::nullopt : std::optional(batched);
}

bool may_differ_from_loop(c10::ScalarType result, c10::ScalarType too_wide) {
  return result == too_wide || result == at::kBool || at::isReducedFloatingType(result) ||
         at::isFloatingType(result) != at::isFloatingType(too_wide);
}

}  // namespace crosslane::mapping
