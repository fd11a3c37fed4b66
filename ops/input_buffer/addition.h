// One addition across layouts and streams, and the kernels of input_buffer_add.
#pragma once

#include <crosslane/input_buffer.h>

namespace crosslane {

/// Whether two tensors agree in shape, dtype and device.
bool can_be_summed(const at::Tensor& first, const at::Tensor& second);
/// As in "float32 [2, 3] on cpu".
std::string describe(const at::Tensor& tensor);

/// Whether ATen can add this sparse tensor: of compressed ones, it adds only plain CSR matrices,
/// and not in half types.
bool adds_as_it_is(const at::Tensor& tensor);
/// `first + second` for any mix of dense and sparse layouts. It is dense if either is.
at::Tensor add_any_layouts(const at::Tensor& first, const at::Tensor& second);

/// The streams of one arrival on a device.
struct Arrival {
  /// A lane that is not given, or has no stream, stands for the device's current stream.
  Arrival(c10::Device device, const std::optional<Lane>& producer_lane,
          const std::optional<Lane>& consumer_lane);

  c10::Stream producer;
  c10::Stream consumer;
  /// Where the sum runs: the first of consumer, producer and current stream that is on the device.
  c10::Stream summer;
};

namespace kernels {

using LaneName = std::optional<std::string_view>;

void check_input_buffer_add(const at::Tensor& total, const at::Tensor& addend);
at::Tensor input_buffer_add(const at::Tensor& total, const at::Tensor& addend, LaneName producer,
                            LaneName consumer, bool traced);
at::Tensor input_buffer_add_shape(const at::Tensor& total, const at::Tensor& addend,
                                  LaneName producer, LaneName consumer, bool traced);
at::Tensor input_buffer_add_autograd(const at::Tensor& total, const at::Tensor& addend,
                                     LaneName producer, LaneName consumer, bool traced);

}  // namespace kernels
}  // namespace crosslane
