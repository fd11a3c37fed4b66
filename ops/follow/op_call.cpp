#include "follow/op_call.h"

#include <c10/util/flat_hash_map.h>

#include "graph/constants.h"
#include "graph/program.h"

namespace crosslane::follow {
namespace {

constexpr std::string_view kAten = "aten::";

OpFacts facts_of(const c10::OperatorHandle& op) {
  if (!op.schema().name().starts_with(kAten)) {
    return OpFacts(op);  // Such an op may be unloaded, and another get its handle.
  }
  thread_local ska::flat_hash_map<c10::OperatorHandle, OpFacts> known;
  const auto found = known.find(op);
  return found != known.end() ? found->second : known.emplace(op, op).first->second;
}

}  // namespace

OpFacts::OpFacts(const c10::OperatorHandle& op)
    : name(op.schema().name()),
      hash(std::hash<std::string_view>()(name)),
      is_view(std::ranges::any_of(op.schema().returns(),
                                  [](const c10::Argument& result) {
                                    return result.alias_info() && !result.alias_info()->isWrite();
                                  })),
      is_pointwise(op.hasTag(at::Tag::pointwise)),
      crosses_devices(is_among(name, {"aten::copy_", "aten::to", "aten::type_as",
                                      torch_private::kShallowCopyCheckName})),
      keeps_statistics(
          is_among(name, {"aten::batch_norm", "aten::native_batch_norm", "aten::instance_norm"})) {
  if (name.starts_with(kAten)) {
    name.remove_prefix(kAten.size());
  }
  const auto& formals = op.schema().arguments();
  for (size_t index = 0; index < formals.size(); ++index) {
    const c10::Argument& formal = formals[index];
    if (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) {
      written |= bit_of(index);
    }
    if (!op.schema().name().starts_with(kAten)) {
      continue;
    }
    if (is_among(formal.name(), {"batch_sizes", "tensor_indices_or_sections"}) ||
        (formal.name() == "lengths" && name.ends_with("pack_padded_sequence"))) {
      on_host |= bit_of(index);
    }
    if (is_pointwise || is_among(formal.name(), {"alpha", "beta", "fill_value"})) {
      factors |= bit_of(index);
    }
    if ((index == 0 && (name.starts_with("new_") || name.ends_with("_like"))) ||
        (formal.name() == "other" && is_among(name, {"to", "type_as"}))) {
      templates |= bit_of(index);
    }
  }
}

OpCall::OpCall(const c10::OperatorHandle& called, c10::DispatchKeySet dispatch_keys,
               torch::jit::Stack& values)
    : op(called),
      keys(dispatch_keys),
      stack(values),
      facts(facts_of(called)),
      first_(values.size() - called.schema().arguments().size()) {
  if (facts.keeps_statistics && (is_set("training") || is_set("use_input_stats"))) {
    for (const char* name : {"running_mean", "running_var"}) {
      facts.written |= bit_of(argument(name) - arguments().data());
    }
  }
}

c10::IValue* OpCall::argument(std::string_view name) const {
  const auto& formals = op.schema().arguments();
  const auto found = std::ranges::find(formals, name, &c10::Argument::name);
  return found == formals.end() ? nullptr : &arguments()[found - formals.begin()];
}

bool OpCall::is_set(std::string_view name) const {
  const c10::IValue* value = argument(name);
  return value != nullptr && value->isBool() && value->toBool();
}

Tensors OpCall::results() const {
  Tensors all;
  graph::for_each_tensor(c10::ArrayRef(stack).slice(first_), [&](const at::Tensor& result) {
    if (result.defined()) {
      all.push_back(result);
    }
  });
  return all;
}

void OpCall::for_each_tensor(c10::function_ref<void(const at::Tensor&, uint64_t)> visit) const {
  for (size_t index = first_; index < stack.size(); ++index) {
    graph::for_each_tensor(stack[index], [&](const at::Tensor& tensor) {
      if (tensor.defined() && !graph::is_number(tensor)) {
        visit(tensor, bit_of(index - first_));
      }
    });
  }
}

void map_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> function) {
  if (value.isTensor()) {
    if (!graph::is_number(value.toTensor())) {
      value = function(value.toTensor());
    }
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    torch_private::GenericList mapped(value.toList().elementType());
    for (c10::IValue element : value.toListRef()) {
      map_tensors(element, function);
      mapped.push_back(std::move(element));
    }
    value = mapped;
  }
}

}  // namespace crosslane::follow
