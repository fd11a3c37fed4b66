#pragma once

#include <crosslane/lane.h>

#include "core/streams.h"

namespace crosslane {

/// One running sum, and the order of the streams that touch it. Its owner does the locking.
class Slot {
 public:
  bool empty() const { return !sum_.defined(); }

  /// Throws, and changes nothing, if the tensor does not match the sum.
  void add(at::Tensor tensor, const std::optional<Lane>& producer = std::nullopt,
           const std::optional<Lane>& consumer = std::nullopt);

  /// The sum, ready for each consumer that was named, and for the current stream if one was not.
  at::Tensor read();
  at::Tensor take();

 private:
  void add_to_sum(at::Tensor tensor, c10::Stream producer);

  at::Tensor sum_;
  c10::Stream summer_{c10::Stream::DEFAULT, c10::kCPU};
  StreamMark written_{summer_};
  std::vector<c10::Stream> consumers_;
  bool reader_consumes_ = false;
  /// The sum has been in other hands, which may have queued a read of it on any stream.
  bool lent_ = false;
};

}  // namespace crosslane
