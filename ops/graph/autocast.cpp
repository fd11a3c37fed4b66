#include "graph/autocast.h"

#include <ATen/autocast_mode.h>

namespace crosslane::graph {

namespace autocast = at::autocast;

AutocastState autocast_off(c10::Device device) {
  AutocastState state{{c10::kCPU, std::nullopt}};
  if (!device.is_cpu() && autocast::is_autocast_available(device.type())) {
    state.push_back({device.type(), std::nullopt});
  }
  return state;
}

AutocastState current_autocast(c10::Device device) {
  AutocastState state = autocast_off(device);
  for (Autocast& setting : state) {
    if (autocast::is_autocast_enabled(setting.device)) {
      setting.dtype = autocast::get_autocast_dtype(setting.device);
    }
  }
  return state;
}

bool is_on(const AutocastState& state) {
  return std::ranges::any_of(state, [](const Autocast& one) { return one.dtype.has_value(); });
}

int autocast_depth() {
  autocast::increment_nesting();
  return autocast::decrement_nesting();
}

AutocastGuard::AutocastGuard(const AutocastState& state) {
  if (state.empty()) {
    return;
  }
  // Nothing would clear a cache that is filled outside the user's own autocast block.
  cached_casts_ = autocast::is_autocast_cache_enabled();
  autocast::set_autocast_cache_enabled(false);
  for (const auto& [device, dtype] : state) {
    saved_.push_back(
        {device, autocast::is_autocast_enabled(device), autocast::get_autocast_dtype(device)});
    autocast::set_autocast_enabled(device, dtype.has_value());
    if (dtype) {
      autocast::set_autocast_dtype(device, *dtype);
    }
  }
}

AutocastGuard::~AutocastGuard() {
  std::ranges::reverse(saved_);
  for (const Saved& saved : saved_) {
    autocast::set_autocast_enabled(saved.device, saved.enabled);
    autocast::set_autocast_dtype(saved.device, saved.dtype);
  }
  if (!saved_.empty()) {
    autocast::set_autocast_cache_enabled(cached_casts_);
  }
}

}  // namespace crosslane::graph
