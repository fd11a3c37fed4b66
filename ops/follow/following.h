#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "core/streams.h"
#include "follow/layout.h"
#include "follow/scalars.h"
#include "follow/undo.h"
#include "pipeline/stages.h"

namespace crosslane::follow {

/// Where the memory of a tensor was made.
struct Origin {
  static constexpr size_t kCaller = SIZE_MAX;

  size_t micro_batch;
  size_t stage;
  /// False for what comes from the state and constants alone.
  bool has_rows;
};

/// What the micro-batches of one call share, where the stages follow the model's own forward.
///
/// `Stages::run` is then called once for each, as stage 0, and runs the whole model. It gets two
/// channels, the tensors that have been cut and the others, and returns one.
class Following {
 public:
  enum class Rows : uint8_t {
    kIgnored,
    kWatched,  // The formula is only looked at.
    kJoined,   // Its leaves are returned after the outputs.
    kStrict,   // Besides, the first coupling of rows is an error.
    kTrial,    // As kJoined, without chance, and with its writes noted in `undo`.
  };
  /// What the observer saw of one micro-batch.
  struct Seen {
    Scalars::Result scalars;
    /// Of the kinds of op, and of the values that Python read.
    size_t ops = 0;
    size_t reads = 0;
    /// The epsilon of the coarsest half-precision type that an op gave.
    double epsilon = 0;
    /// In a trial, each op that mixes the elements along some dimensions, and their number.
    std::set<std::pair<std::string, int64_t>> extents{};
  };
  /// A place in forward where an op takes a number, and that number's magnitude.
  using Factor = std::pair<int64_t, double>;

  Following(Layout state, Rows how, std::shared_ptr<Undo> writes)
      : layout(std::move(state)), rows(how), undo(std::move(writes)), uses_(layout.size()) {}

  /// Makes the stages of a call follow its model.
  static void attach(const std::shared_ptr<Following>& self, pipeline::Stages& stages);

  std::optional<Origin> origin_of(const at::Tensor& tensor);
  /// Memory that is known keeps its origin, and may come to have rows.
  void note_origin(const at::Tensor& tensor, Origin origin);
  void forget_freed_memory();
  /// The end of the stage that made a tensor. It is null until then, and on the CPU.
  std::shared_ptr<StreamMark>& end_of(size_t micro_batch, size_t stage);
  /// The caller's work before the call, on a device.
  std::shared_ptr<StreamMark> start_on(c10::Device device) const;

  /// Throws if a tensor of the state is both written and used outside its stage.
  void note_use(const Layout::Entry& entry, bool is_borrowed, bool is_written);
  void couple(const std::string& reason);
  /// The first reason given; empty if there was none.
  std::string coupling();
  void note_factors(const std::vector<Factor>& factors);
  /// For each place, the least and the greatest magnitude in any micro-batch.
  std::vector<std::tuple<int64_t, double, double>> factors();

  const Layout layout;
  const Rows rows;
  const std::shared_ptr<Undo> undo;
  /// For each micro-batch.
  std::vector<Seen> seen;
  uint64_t caller_thread = 0;
  /// Whether code that the user has compiled ran, whose kernels the observer does not see.
  std::atomic<bool> has_graphs = false;

 private:
  void add_micro_batch(const pipeline::Bundles& inputs);

  std::mutex mutex_;
  /// The weak reference keeps other memory from getting the address.
  ska::flat_hash_map<const void*, std::pair<torch_private::WeakStorage, Origin>> origins_;
  size_t origins_after_sweep_ = 0;
  std::vector<std::shared_ptr<StreamMark>> starts_;
  std::vector<std::shared_ptr<StreamMark>> ends_;
  std::vector<std::atomic<uint8_t>> uses_;
  std::string coupling_;
  ska::flat_hash_map<int64_t, std::pair<double, double>> factors_;
};

}  // namespace crosslane::follow
