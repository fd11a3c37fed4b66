#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>
#include <crosslane/export.h>

#include <optional>
#include <string>
#include <string_view>

namespace crosslane {

/// A place where work runs in order: a device and a stream on it.
///
/// "cuda:1" is that GPU's default stream, "cuda:1/2" one more stream of it, and "cpu:0" and
/// "cpu:1" are two shares of the cores. A number means that accelerator, or a CPU lane where there
/// is none. The constructors are implicit, so that any of these will do where a lane is asked for.
class CROSSLANE_API Lane {
 public:
  Lane(const std::string& name);
  Lane(std::string_view name) : Lane(std::string(name)) {}
  Lane(const char* name) : Lane(std::string(name)) {}
  Lane(int index) : Lane(std::to_string(index)) {}
  Lane(c10::Device device) : Lane(device.str()) {}
  Lane(c10::DeviceType type) : Lane(c10::Device(type)) {}
  Lane(c10::Stream stream);

  /// A plain value from which the lane can be made again, in this process or another.
  const std::string& name() const { return name_; }
  /// The device that the lane's tensors are on. For every CPU lane it is plain "cpu".
  c10::Device device() const { return stream_.device(); }
  c10::Stream stream() const { return stream_; }

  bool operator==(const Lane& other) const { return name_ == other.name_; }

 private:
  std::string name_;
  c10::Stream stream_{c10::Stream::DEFAULT, c10::kCPU};
};

/// The lane of the innermost `on_lane` on this thread, if there is one.
CROSSLANE_API std::optional<Lane> current_lane();

/// Makes a lane, with its device and stream, current on this thread until it is destroyed.
class CROSSLANE_API LaneGuard {
 public:
  explicit LaneGuard(const Lane& lane);
  ~LaneGuard();
  LaneGuard(const LaneGuard&) = delete;
  LaneGuard& operator=(const LaneGuard&) = delete;

 private:
  c10::OptionalStreamGuard stream_;
  std::optional<Lane> previous_;
};

[[nodiscard]] inline LaneGuard on_lane(const Lane& lane) {
  return LaneGuard(lane);
}

}  // namespace crosslane
