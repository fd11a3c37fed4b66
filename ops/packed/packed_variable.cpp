#include <ATen/DeviceAccelerator.h>
#include <crosslane/packed_variable.h>

#include <atomic>

#include "core/dispatch.h"
#include "core/streams.h"
#include "packed/updates.h"

namespace crosslane {
namespace {

constexpr const char* kPrefix = "crosslane.PackedVariable: ";

std::string unique_name() {
  static std::atomic<uint64_t> count = 0;
  return c10::str("packed_", count++);
}

void check_component(const std::vector<at::Tensor>& tensors, const std::vector<Lane>& lanes,
                     size_t index) {
  const at::Tensor& tensor = tensors[index];
  TORCH_CHECK_VALUE(tensor.sizes() == tensors[0].sizes(), kPrefix, "component ", index,
                    " has shape ", tensor.sizes(), " but component 0 has ", tensors[0].sizes(),
                    "; all need the same shape");
  TORCH_CHECK_VALUE(tensor.dtype() == tensors[0].dtype(), kPrefix, "component ", index, " is ",
                    tensor.scalar_type(), " but component 0 is ", tensors[0].scalar_type(),
                    "; all need the same dtype");
  TORCH_CHECK_VALUE(tensor.is_meta() || tensor.device() == lanes[index].device(), kPrefix,
                    "component ", index, " is on ", tensor.device(), " but its lane is ",
                    lanes[index].name(), "; move it there first");
  const auto first = std::ranges::find(lanes, lanes[index]) - lanes.begin();
  TORCH_CHECK_VALUE(std::cmp_equal(first, index), kPrefix, "components ", first, " and ", index,
                    " are both on lane ", lanes[index].name(),
                    "; give each its own in devices, as in cpu:0 and cpu:1");
}

std::string who(const PackedVariable& variable) {
  return c10::str("the component of '", variable.name(), "' on ", variable.device().name());
}

/// Runs an update on the current stream. Through a view, that need not be the lane's stream, so the
/// update goes after all that the lane has queued, and before all that it queues next.
template <typename Update>
void in_lane_order(const PackedVariable& variable, bool is_pinned, const Update& update) {
  const at::Tensor component = variable.value();
  if (!is_pinned || !has_streams(component.device()) || is_traced()) {
    update(component);
    return;
  }
  const c10::Stream own = variable.device().stream();
  const c10::Stream current = current_stream(component.device());
  hand_over(component, own, current);
  update(component);
  hand_over(component, current, own);
}

void assign_as(const char* how, const PackedVariable& variable, bool is_pinned,
               const at::Tensor& value) {
  in_lane_order(variable, is_pinned, [&](const at::Tensor& component) {
    kernels::packed_assign(component, how, value, who(variable));
  });
}

void scatter_as(const char* how, const PackedVariable& variable, bool is_pinned,
                const at::Tensor& indices, const at::Tensor& updates) {
  in_lane_order(variable, is_pinned, [&](const at::Tensor& component) {
    kernels::packed_scatter(component, how, indices, updates, who(variable));
  });
}

}  // namespace

struct PackedVariable::Components {
  std::vector<at::Tensor> tensors;
  std::vector<Lane> lanes;
  std::string name;
};

PackedVariable::PackedVariable(std::vector<at::Tensor> tensors,
                               const std::optional<std::vector<Lane>>& devices,
                               std::optional<std::string> name) {
  TORCH_CHECK_VALUE(!tensors.empty(), kPrefix, "tensors is empty; pass at least one component");
  TORCH_CHECK_VALUE(!devices || devices->size() == tensors.size(), kPrefix, "there are ",
                    tensors.size(), " components but ", devices ? devices->size() : 0,
                    " devices; give one for each");
  std::vector<Lane> lanes;
  for (size_t index = 0; index < tensors.size(); ++index) {
    TORCH_CHECK_TYPE(tensors[index].defined(), kPrefix, "component ", index, " is not a tensor");
    lanes.push_back(devices ? (*devices)[index] : Lane(tensors[index].device()));
    check_component(tensors, lanes, index);
  }
  components_ = std::make_shared<const Components>(
      Components{std::move(tensors), std::move(lanes), name ? std::move(*name) : unique_name()});
}

const std::string& PackedVariable::name() const {
  return components_->name;
}
const std::vector<Lane>& PackedVariable::devices() const {
  return components_->lanes;
}
const std::vector<at::Tensor>& PackedVariable::components() const {
  return components_->tensors;
}

bool PackedVariable::requires_grad() const {
  return std::ranges::any_of(components(), &at::Tensor::requires_grad);
}

bool PackedVariable::is_initialized() const {
  return std::ranges::none_of(components(), &at::Tensor::is_meta);
}

size_t PackedVariable::index_of(const Lane& lane) const {
  const auto found = std::ranges::find(devices(), lane);
  TORCH_CHECK_VALUE(
      found != devices().end(), kPrefix, "'", name(), "' has no component on ", lane.name(),
      "; its lanes are ",
      c10::Join(", ", c10::fmap(devices(), [](const Lane& known) { return known.name(); })));
  return found - devices().begin();
}

size_t PackedVariable::current_index() const {
  if (const auto lane = current_lane()) {
    return index_of(*lane);
  }
  const auto accelerated =
      std::ranges::find_if(devices(), [](const Lane& lane) { return has_streams(lane.device()); });
  if (accelerated == devices().end()) {
    return index_of(devices()[0].device().is_meta() ? c10::kMeta : c10::kCPU);
  }
  const c10::Device device(accelerated->device().type(), at::accelerator::getDeviceIndex());
  const auto on_stream = std::ranges::find(devices(), current_stream(device), &Lane::stream);
  return on_stream != devices().end() ? on_stream - devices().begin() : index_of(device);
}

at::Tensor PackedVariable::get_var_on_device(const Lane& lane) const {
  return components()[index_of(lane)];
}

at::Tensor PackedVariable::get_var_on_current_device() const {
  return components()[current_index()];
}

at::Tensor PackedVariable::value() const {
  return components()[pinned_ ? *pinned_ : current_index()];
}

const Lane& PackedVariable::device() const {
  return devices()[pinned_ ? *pinned_ : current_index()];
}

PackedVariable PackedVariable::on_device(const Lane& lane) const {
  PackedVariable view = *this;
  view.pinned_ = index_of(lane);
  return view;
}

const PackedVariable& PackedVariable::assign(const at::Tensor& value) const {
  assign_as("assign", *this, pinned_.has_value(), value);
  return *this;
}

const PackedVariable& PackedVariable::assign_add(const at::Tensor& delta) const {
  assign_as("assign_add", *this, pinned_.has_value(), delta);
  return *this;
}

const PackedVariable& PackedVariable::assign_sub(const at::Tensor& delta) const {
  assign_as("assign_sub", *this, pinned_.has_value(), delta);
  return *this;
}

#define CROSSLANE_DEFINE_SCATTER(method)                                          \
  const PackedVariable& PackedVariable::method(const at::Tensor& indices,         \
                                               const at::Tensor& updates) const { \
    scatter_as(#method, *this, pinned_.has_value(), indices, updates);            \
    return *this;                                                                 \
  }

CROSSLANE_DEFINE_SCATTER(scatter_add)
CROSSLANE_DEFINE_SCATTER(scatter_sub)
CROSSLANE_DEFINE_SCATTER(scatter_mul)
CROSSLANE_DEFINE_SCATTER(scatter_div)
CROSSLANE_DEFINE_SCATTER(scatter_min)
CROSSLANE_DEFINE_SCATTER(scatter_max)
CROSSLANE_DEFINE_SCATTER(scatter_update)

}  // namespace crosslane
