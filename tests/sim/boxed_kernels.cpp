#include "boxed_kernels.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "generator.h"
#include "guard.h"
#include "host_mirror.h"
#include "operands.h"

namespace crosslane::sim {
namespace {

std::optional<c10::Device> first_sim_device(c10::ArrayRef<c10::IValue> values) {
  std::optional<c10::Device> found;
  for (const c10::IValue& value : values) {
    if (!found && value.isDevice() && value.toDevice().type() == kSim) {
      found = resolve_device(value.toDevice().index());
    }
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (!found && tensor.is_privateuseone()) {
        found = tensor.device();
      }
      return tensor;
    });
  }
  return found;
}

void check_devices(std::string_view op, const std::vector<Operand>& operands, c10::Device device) {
  for (const auto& [tensor, is_written, is_index] : operands) {
    const bool may_be_on_cpu = is_index || (tensor.dim() == 0 && !is_written);
    TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_cpu), op,
                ": Expected all tensors to be on the same device, but found at least two devices, ",
                device, " and ", tensor.device(), "!");
  }
}

// On CUDA the host waits for an op that gives it a value, or whose output's shape depends on data.
bool blocks_host(const c10::OperatorHandle& op, const std::vector<Operand>& operands) {
  if (op.schema().name() == "aten::index") {
    return std::ranges::any_of(operands, [](const Operand& operand) {
      const c10::ScalarType type = operand.tensor.scalar_type();
      return operand.is_index && (type == c10::kBool || type == c10::kByte);
    });
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_generator(const c10::Argument& argument) {
  const auto* optional = argument.type()->castRaw<c10::OptionalType>();
  const c10::TypePtr& type = optional ? optional->getElementType() : argument.type();
  return type->kind() == c10::TypeKind::GeneratorType;
}

// As CUDA's kernel computes. In torch 2.12, the CPU's loses the update of a half tensor.
void call_in_float(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> widened;
  for (c10::IValue& value : stack) {
    if (value.isTensorList()) {
      value = map_tensors(value, [&](const at::Tensor& tensor) {
        return at::isReducedFloatingType(tensor.scalar_type())
                   ? widened.emplace_back(tensor, tensor.to(at::kFloat)).second
                   : tensor;
      });
    }
  }
  op.callBoxed(&stack);
  for (const auto& [narrow, wide] : widened) {
    narrow.copy_(wide);
  }
}

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const torch::jit::Stack values = torch::jit::pop(*stack, schema.arguments().size());
  const std::vector<Operand> operands = operands_of(schema, values);
  const std::optional<c10::Device> device = first_sim_device(values);
  TORCH_CHECK(device, schema.name(), ": a sim generator cannot fill a tensor of another device");
  check_devices(schema.name(), operands, *device);

  at::Generator generator;
  HostMirror mirror(schema.name(), *device);
  torch::jit::Stack host_stack;
  for (size_t i = 0; i < values.size(); ++i) {
    if (is_generator(schema.arguments()[i])) {
      generator = values[i].isNone() ? default_generator(*device) : values[i].toGenerator();
      host_stack.emplace_back(host_generator(generator));
    } else if (values[i].isDevice()) {
      host_stack.emplace_back(c10::Device(c10::kCPU));
    } else {
      host_stack.push_back(
          map_tensors(values[i], [&](const at::Tensor& tensor) { return mirror.to_host(tensor); }));
    }
  }
  for (const Operand& operand : operands) {
    if (operand.is_written) {
      HostMirror::ask_to_write(operand.tensor);
    }
    // A sparse output may get new buffers, and then the old ones are only read.
    if (!operand.is_written || operand.tensor.layout() != c10::kStrided) {
      mirror.record(operand.tensor, Access::Read);
    }
  }

  if (schema.name() == "aten::_fused_sgd_") {
    call_in_float(op, host_stack);
  } else {
    const auto lock =
        generator.defined() ? std::unique_lock(generator.mutex()) : std::unique_lock<std::mutex>();
    op.callBoxed(&host_stack);
  }

  for (const Operand& operand : operands) {
    if (operand.is_written) {
      mirror.write_back(operand.tensor);
      mirror.record(operand.tensor, Access::Write);
    }
  }
  for (const c10::IValue& result : host_stack) {
    stack->push_back(
        map_tensors(result, [&](const at::Tensor& host) { return mirror.to_device(host); }));
  }
  if (blocks_host(op, operands)) {
    synchronize(work_queued_on(current_stream(*device)));
  }
}

void run_unchanged(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const c10::OptionalDeviceGuard on_device(
      first_sim_device(torch::jit::last(*stack, op.schema().arguments().size())));
  const c10::DispatchKey cpu_key = c10::toRuntimePerBackendFunctionalityKey(
      keys.highestFunctionalityKey(), c10::BackendComponent::CPUBit);
  op.redispatchBoxed(c10::DispatchKeySet(cpu_key), stack);
}

}  // namespace crosslane::sim
