// Updates of one component. They are ops so that a compiled function can hold them.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace crosslane::kernels {

/// `how` is the name of the method, as in "assign_add". `who` names the component in errors.
void packed_assign(const at::Tensor& component, std::string_view how, const at::Tensor& value,
                   std::string_view who);
void packed_scatter(const at::Tensor& component, std::string_view how, const at::Tensor& indices,
                    const at::Tensor& updates, std::string_view who);

}  // namespace crosslane::kernels
