// Autograd nodes made by hand, in a way that every supported torch accepts.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <memory>
#include <type_traits>

namespace crosslane {

/// Makes a new node with these edges the grad_fn of `result`.
template <typename NodeType>
void attach_node(const at::Tensor& result, torch::autograd::edge_list edges) {
  // Older versions hold nodes by shared_ptr, and have no creation hooks.
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, NodeType>) {
    const auto node = c10::make_intrusive<NodeType>(std::move(edges));
    torch::autograd::set_history(result, node);
    if constexpr (requires { fire_node_creation_hooks(node); }) {
      fire_node_creation_hooks(node);
    }
  } else {
    const std::shared_ptr<NodeType> node(new NodeType(std::move(edges)),
                                         [](NodeType* unused) { deleteNode(unused); });
    torch::autograd::set_history(result, node);
  }
}

}  // namespace crosslane
