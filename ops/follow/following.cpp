#include "follow/following.h"

#include "follow/follower.h"

namespace crosslane::follow {

void Following::attach(const std::shared_ptr<Following>& self, pipeline::Stages& stages) {
  // Compiled code may refuse to keep its graph.
  stages.has_one_backward = self->rows == Rows::kTrial;
  stages.windows = self->layout.windows();
  for (size_t stage = 0; stage < std::min(stages.windows.size(), stages.parameters.size());
       ++stage) {
    for (const Window& window : stages.windows[stage]) {
      stages.parameters[stage].push_back(window.tensor());
    }
  }
  stages.follow = [self](pipeline::StepContext& step, const pipeline::Bundles& inputs) {
    TORCH_CHECK_VALUE(inputs.size() == 2 && step.lanes == self->layout.lanes(),
                      "crosslane.Pipeline: automatic stages need two channels of inputs, and the ",
                      "lanes of their layout");
    self->add_micro_batch(inputs);
    return std::make_unique<Follower>(step, self, self->seen.size() - 1, inputs);
  };
}

void Following::add_micro_batch(const pipeline::Bundles& inputs) {
  caller_thread = at::RecordFunction::currentThreadId();
  seen.emplace_back();
  ends_.resize(seen.size() * layout.lanes().size());
  const auto start = [&](c10::Device device) {
    if (has_streams(device) && !start_on(device)) {
      starts_.emplace_back(std::make_shared<StreamMark>(current_stream(device)))->pin();
    }
  };
  for (const Lane& lane : layout.lanes()) {
    start(lane.device());
  }
  for (size_t channel = 0; channel < inputs.size(); ++channel) {
    for (const at::Tensor& input : inputs[channel]) {
      if (input.defined()) {
        start(input.device());
        note_origin(input, {Origin::kCaller, 0, /*has_rows=*/channel == 0});
      }
    }
  }
}

std::optional<Origin> Following::origin_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto found = origins_.find(torch_private::storage_id_of(tensor));
  return found == origins_.end() ? std::nullopt : std::optional(found->second.second);
}

void Following::note_origin(const at::Tensor& tensor, Origin origin) {
  if (const void* id = torch_private::storage_id_of(tensor)) {
    std::pair entry(torch_private::weak_storage_of(tensor), origin);
    const std::scoped_lock lock(mutex_);
    origins_.emplace(id, std::move(entry)).first->second.second.has_rows |= origin.has_rows;
  }
}

void Following::forget_freed_memory() {
  const std::scoped_lock lock(mutex_);
  // A sweep after every task would cost time quadratic in the micro-batches that are held.
  if (origins_.size() < 2 * origins_after_sweep_) {
    return;
  }
  for (auto entry = origins_.begin(); entry != origins_.end();) {
    entry = entry->second.first.expired() ? origins_.erase(entry) : std::next(entry);
  }
  origins_after_sweep_ = origins_.size();
}

std::shared_ptr<StreamMark>& Following::end_of(size_t micro_batch, size_t stage) {
  return ends_[micro_batch * layout.lanes().size() + stage];
}

std::shared_ptr<StreamMark> Following::start_on(c10::Device device) const {
  const auto found =
      std::ranges::find(starts_, device, [](const auto& mark) { return mark->stream().device(); });
  return found == starts_.end() ? nullptr : *found;
}

void Following::note_use(const Layout::Entry& entry, bool is_borrowed, bool is_written) {
  TORCH_CHECK(!is_written || !entry.is_offloaded, "crosslane.Pipeline: forward writes to an ",
              "offloaded weight of shape ", entry.tensor.sizes(), ", which it did not do when the ",
              "cuts were chosen; call recapture(), or pass offload=False");
  const uint8_t own = (is_borrowed ? 1 : 0) | (is_written ? 2 : 0);
  const bool is_both = own != 0 && (uses_[entry.number].fetch_or(own) | own) == 3;
  // A trial has found the coupling, and its numbers are thrown away.
  TORCH_CHECK(!is_both || seen.size() == 1 || rows == Rows::kTrial,
              "crosslane.Pipeline: a parameter or buffer of shape ", entry.tensor.sizes(),
              " is updated, and two stages use it side by side; call recapture() to choose the ",
              "cuts again, or put both uses in one stage with split_at");
}

void Following::couple(const std::string& reason) {
  {
    const std::scoped_lock lock(mutex_);
    if (coupling_.empty()) {
      coupling_ = reason;
    }
  }
  TORCH_CHECK(rows != Rows::kStrict, "crosslane.Pipeline: the rows are coupled: ", reason);
}

std::string Following::coupling() {
  const std::scoped_lock lock(mutex_);
  return coupling_;
}

void Following::note_factors(const std::vector<Factor>& factors) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [place, size] : factors) {
    auto& [least, greatest] = factors_.emplace(place, std::pair(size, size)).first->second;
    least = std::min(least, size);
    greatest = std::max(greatest, size);
  }
}

std::vector<std::tuple<int64_t, double, double>> Following::factors() {
  const std::scoped_lock lock(mutex_);
  return c10::fmap(factors_, [](const auto& one) {
    return std::tuple(one.first, one.second.first, one.second.second);
  });
}

}  // namespace crosslane::follow
