#pragma once

#include <crosslane/checkpoint.h>

namespace crosslane::pipeline {

/// What some buffers held before a forward pass, so that its recompute can see the same.
class BufferSnapshot {
 public:
  /// Swaps the snapshot in, and back out when it is destroyed, dropping the writes in between.
  class Rewind {
   public:
    explicit Rewind(const BufferSnapshot& snapshot);
    ~Rewind();
    Rewind(const Rewind&) = delete;
    Rewind& operator=(const Rewind&) = delete;

   private:
    struct Present {
      at::Tensor buffer;
      at::Tensor data;
      uint32_t version;
    };

    std::vector<Present> present_;
  };

 private:
  friend class BufferWatch;

  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_and_copies_;
};

/// Learns which of a stage's buffers its forward pass writes to, so that only those are copied.
class BufferWatch {
 public:
  explicit BufferWatch(const NamedTensors& buffers);

  void before_forward();
  BufferSnapshot after_forward();

 private:
  struct Watched {
    at::Tensor buffer;
    bool written;
    uint32_t version = 0;
    at::Tensor copy{};
  };

  std::vector<Watched> watched_;
  bool first_pass_ = true;
};

/// A tensor's count of writes. It is 0 for an inference tensor, which keeps none.
uint32_t version_of(const at::Tensor& tensor);

}  // namespace crosslane::pipeline
