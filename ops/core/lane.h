#pragma once

#include <crosslane/lane.h>

namespace crosslane {

size_t accelerator_count();

/// The stream of a device that copies to or from `peer`, and does nothing else.
c10::Stream copy_stream(c10::Device device, c10::Device peer);

}  // namespace crosslane
