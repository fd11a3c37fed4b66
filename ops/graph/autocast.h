#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <vector>

namespace crosslane::graph {

struct Autocast {
  c10::DeviceType device;
  /// Empty when autocast is off.
  std::optional<c10::ScalarType> dtype;

  bool operator==(const Autocast&) const = default;
};

using AutocastState = std::vector<Autocast>;

/// This thread's autocast settings for the CPU and for `device`.
AutocastState current_autocast(c10::Device device);
AutocastState autocast_off(c10::Device device);
bool is_on(const AutocastState& state);
/// How many autocast blocks are open, whether or not they changed anything.
int autocast_depth();

class AutocastGuard {
 public:
  explicit AutocastGuard(const AutocastState& state);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  struct Saved {
    c10::DeviceType device;
    bool enabled;
    c10::ScalarType dtype;
  };

  std::vector<Saved> saved_;
  bool cached_casts_ = false;
};

}  // namespace crosslane::graph
