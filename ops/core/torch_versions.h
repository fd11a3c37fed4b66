// What differs between the versions of torch that we build against.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

namespace crosslane {

/// Nodes are held by shared_ptr in older versions, and by intrusive_ptr in newer ones.
using NodePtr = decltype(torch::autograd::Edge::function);

template <typename T, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...),
                              [](T* unused) { deleteNode(unused); });
  }
}

/// Makes a new node with these edges the grad_fn of `result`.
template <typename NodeType>
void attach_node(const at::Tensor& result, torch::autograd::edge_list edges) {
  const auto node = make_node<NodeType>(std::move(edges));
  torch::autograd::set_history(result, node);
  // Older versions have no creation hooks.
  if constexpr (requires { fire_node_creation_hooks(node); }) {
    fire_node_creation_hooks(node);
  }
}

/// By name, as the type belongs to libtorch_python, which we do not link.
inline bool is_python_error(const std::exception& error) {
  return std::string_view(typeid(error).name()).find("python_error") != std::string_view::npos;
}

}  // namespace crosslane
