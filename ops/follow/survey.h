#pragma once

#include <deque>

#include "follow/memory_survey.h"
#include "follow/profile.h"
#include "follow/regions.h"
#include "follow/undo.h"
#include "follow/walker.h"

namespace crosslane::follow {

/// Walks one forward pass, and writes down its profile.
class Survey final : public Walker {
 public:
  Survey(const Layout& layout, at::TensorList inputs, size_t modules, Undo& undo);

  /// Has the profile list the pass's allocations. It must come before any op.
  void count_memory(bool drops_saved);
  bool has_missed_saved() const { return memory_ && memory_->has_missed_saved(); }

  /// No stage begins inside a module that `is_leaf`.
  void begin_module(size_t number, bool is_leaf, const Tensors& arguments);
  void end_module();
  Profile finish(at::TensorList outputs);

  /// What a byte that crosses a cut costs.
  static double cost_per_byte(const std::vector<Lane>& lanes);

 private:
  /// One of the tensors in some memory.
  struct Handle {
    torch_private::WeakTensor tensor;
    size_t made;
    size_t last_use;
  };
  struct Memory {
    size_t value = kNowhere;
    bool is_input = false;
    std::vector<Handle> handles{};
    std::vector<size_t> writes{};
  };
  struct OpenModule {
    size_t number;
    bool is_leaf;
  };

  void execute(OpCall& call) override;
  void note_graph(size_t id, const Tensors& inputs, const Tensors& written) override;
  at::Tensor copy_to(const at::Tensor& tensor, c10::Device device) override;

  size_t position() const { return profile_.costs.size(); }
  const Layout::Entry* entry_of(const at::Tensor& tensor) const {
    return memory_ ? memory_->entry_of(tensor) : layout_.find(tensor);
  }
  void end_position(at::TensorList results, double cost);
  void add_landmark(at::TensorList arguments);
  /// Null for a tensor without a storage.
  Memory* memory_of(const at::Tensor& tensor);
  /// Returns whether this is the first use of a tensor of the state.
  bool note_use(const at::Tensor& tensor, bool is_written);
  void note_result(const at::Tensor& result, std::string_view op);

  CostModel model_;
  Undo& undo_;
  Regions regions_;
  int graph_task_ = torch_private::get_current_graph_task_id();
  Profile profile_;
  std::vector<OpenModule> open_;
  std::vector<bool> is_state_written_;
  /// For each position, autograd's next sequence number after it.
  std::vector<uint64_t> nodes_after_;

  std::deque<Memory> memories_;
  /// A copy on another device counts as its original, so that the cuts do not depend on where the
  /// model is. The weak references keep others from getting the addresses.
  std::unordered_map<const void*, Memory*> by_storage_;
  std::unordered_map<torch_private::TensorId, torch_private::TensorId> originals_;
  std::vector<torch_private::WeakStorage> storages_;
  std::vector<torch_private::WeakTensor> copies_seen_;
  std::optional<MemorySurvey> memory_;
};

}  // namespace crosslane::follow
