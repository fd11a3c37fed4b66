#include "pipeline/parcel.h"

#include <algorithm>

#include "core/lane.h"
#include "core/transfer.h"

namespace crosslane::pipeline {

at::Tensor Parcel::deliver(c10::Stream target) const {
  if (!tensor.defined() || tensor.is_meta()) {
    return tensor;
  }
  const c10::Stream sender =
      tensor.device() == target.device() ? target : copy_stream(tensor.device(), target.device());
  if (ready) {
    ready->hand_over(tensor, sender);
  }
  return transfer(tensor, sender, target);
}

std::vector<Parcel> post(at::TensorList tensors, bool pinned) {
  std::vector<Parcel> parcels;
  parcels.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    std::shared_ptr<StreamMark> ready;
    if (tensor.defined() && has_streams(tensor.device())) {
      const auto neighbour = std::ranges::find_if(parcels, [&](const Parcel& parcel) {
        return parcel.ready && parcel.tensor.device() == tensor.device();
      });
      ready = neighbour != parcels.end()
                  ? neighbour->ready
                  : std::make_shared<StreamMark>(current_stream(tensor.device()));
      if (pinned) {
        ready->pin();
      }
    }
    parcels.push_back({tensor, std::move(ready)});
  }
  return parcels;
}

}  // namespace crosslane::pipeline
