// Calling Python without linking it: the front implements an op that is defined here.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace crosslane::plugin {

class PythonOp {
 public:
  explicit PythonOp(const char* name)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  /// Goes straight to the Python function, past every mode and transform. An exception keeps its
  /// type and traceback.
  template <typename... Arguments>
  c10::IValue operator()(Arguments&&... arguments) const {
    torch::jit::Stack stack{c10::IValue(std::forward<Arguments>(arguments))...};
    op_.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
    return stack.empty() ? c10::IValue() : std::move(stack[0]);
  }

 private:
  c10::OperatorHandle op_;
};

}  // namespace crosslane::plugin
