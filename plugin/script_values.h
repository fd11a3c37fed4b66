// Between C++'s values and TorchScript's, which has None for an undefined tensor and names for
// lanes.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>
#include <crosslane/lane.h>

namespace crosslane::plugin {

using MaybeTensor = std::optional<at::Tensor>;
using Names = std::vector<std::string>;

inline MaybeTensor or_none(at::Tensor tensor) {
  return tensor.defined() ? MaybeTensor(std::move(tensor)) : std::nullopt;
}

inline at::Tensor or_undefined(MaybeTensor tensor) {
  return std::move(tensor).value_or(at::Tensor());
}

inline std::optional<std::vector<Lane>> lanes_named(const std::optional<Names>& names) {
  return names ? std::optional(std::vector<Lane>(names->begin(), names->end())) : std::nullopt;
}

inline Names names_of(const std::vector<Lane>& lanes) {
  return c10::fmap(lanes, [](const Lane& lane) { return lane.name(); });
}

}  // namespace crosslane::plugin
