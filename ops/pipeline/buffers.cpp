#include "pipeline/buffers.h"

namespace crosslane::pipeline {

uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

BufferSnapshot::Rewind::Rewind(const BufferSnapshot& snapshot) {
  // Copied first, so that running out of memory swaps nothing; and again on each rewind, as the
  // recompute writes to what it is given.
  const auto past = c10::fmap(snapshot.buffers_and_copies_,
                              [](const auto& saved) { return saved.second.clone(); });
  for (size_t index = 0; index < past.size(); ++index) {
    const at::Tensor& buffer = snapshot.buffers_and_copies_[index].first;
    present_.push_back({buffer, buffer.variable_data(), version_of(buffer)});
    buffer.set_data(past[index]);
  }
}

BufferSnapshot::Rewind::~Rewind() {
  for (auto present = present_.rbegin(); present != present_.rend(); ++present) {
    present->buffer.set_data(present->data);
    c10::VariableVersion counter = present->buffer.unsafeGetTensorImpl()->version_counter();
    counter.set_version(present->version);
  }
}

BufferWatch::BufferWatch(const NamedTensors& buffers) {
  for (const auto& [name, buffer] : buffers) {
    if (buffer.defined() && !buffer.is_inference()) {
      // ATen updates running statistics without counting the write.
      watched_.push_back({buffer, /*written=*/name.find("running_") != std::string::npos});
    }
  }
}

void BufferWatch::before_forward() {
  for (Watched& one : watched_) {
    one.version = version_of(one.buffer);
    if (one.written || first_pass_) {
      one.copy = one.buffer.detach().clone();
    }
  }
}

BufferSnapshot BufferWatch::after_forward() {
  BufferSnapshot snapshot;
  for (Watched& one : watched_) {
    one.written = one.written || version_of(one.buffer) != one.version;
    at::Tensor copy = std::exchange(one.copy, {});
    if (one.written) {
      // A first write in a later pass comes too late to be undone, but is still made only once.
      snapshot.buffers_and_copies_.emplace_back(
          one.buffer, copy.defined() ? std::move(copy) : one.buffer.detach().clone());
    }
  }
  first_pass_ = false;
  return snapshot;
}

}  // namespace crosslane::pipeline
