// Automatic stages, for the Python front.
#include <thread>

#include "follow/cuts.h"
#include "follow/survey.h"
#include "plugin/following_object.h"
#include "plugin/script_values.h"

namespace crosslane::plugin {
namespace {

using follow::Following;

struct LayoutObject : torch::CustomClassHolder {
  LayoutObject(const Names& lanes, const Tensors& state, const Numbers& stages)
      : layout({lanes.begin(), lanes.end()}, state, stages) {}

  follow::Layout layout;
};
using LayoutPtr = c10::intrusive_ptr<LayoutObject>;

struct UndoObject : torch::CustomClassHolder {
  explicit UndoObject(const Tensors& watched) {
    for (const at::Tensor& tensor : watched) {
      undo->remember(tensor);
    }
  }

  std::shared_ptr<follow::Undo> undo = std::make_shared<follow::Undo>();
};
using UndoPtr = c10::intrusive_ptr<UndoObject>;

/// A block in which this thread's ops are walked, surveyed or hidden from an enclosing block.
struct WalkObject : torch::CustomClassHolder {
  void check_may_begin() {
    TORCH_CHECK(!walker && !pause && !unobserved,
                "crosslane.Pipeline: this walk has begun already");
    thread = std::this_thread::get_id();
  }
  follow::Survey& survey() const {
    auto* found = dynamic_cast<follow::Survey*>(walker.get());
    TORCH_CHECK(found != nullptr, "crosslane.Pipeline: no survey is running");
    return *found;
  }

  std::optional<follow::Layout> layout;
  std::shared_ptr<follow::Undo> undo;
  std::unique_ptr<follow::Walker> walker;
  std::optional<Observer::Scope> pause;
  std::optional<torch_private::ExcludeDispatchKeyGuard> unobserved;
  std::thread::id thread = std::this_thread::get_id();
};
using WalkPtr = c10::intrusive_ptr<WalkObject>;

using FollowingPtr = c10::intrusive_ptr<FollowingObject>;

const Following::Seen& seen_in(const FollowingPtr& self, int64_t micro_batch) {
  const std::vector<Following::Seen>& seen = self->following->seen;
  TORCH_CHECK_INDEX(micro_batch >= 0 && micro_batch < std::ssize(seen),
                    "crosslane.Pipeline: there is no micro-batch ", micro_batch);
  return seen[micro_batch];
}

void define_profile(torch::Library& m) {
  using Cuts = std::vector<size_t>;
  m.class_<ProfileObject>("_Profile")
      .def(torch::init<>())
      // Those among which it is to be cut, which need not be the survey's.
      .def("set_lanes",
           [](const ProfilePtr& self, const Names& lanes) {
             TORCH_CHECK_VALUE(!lanes.empty(), "crosslane.Pipeline: cuts need a lane");
             self->cost_per_byte = follow::Survey::cost_per_byte({lanes.begin(), lanes.end()});
             self->stages = lanes.size();
           })
      .def("cuts",
           [](const ProfilePtr& self, int64_t begin, int64_t end) {
             return as_numbers(self->profile.cuts(self->stages, self->cost_per_byte, begin, end));
           })
      .def("costs", [](const ProfilePtr& self) { return self->profile.costs; })
      // For each tensor of the state; -1 if it has none.
      .def("first_uses",
           [](const ProfilePtr& self) {
             return c10::fmap(self->profile.uses, [](const Cuts& uses) {
               return uses.empty() ? int64_t{-1} : static_cast<int64_t>(uses.front());
             });
           })
      // What does not shrink with the rows, what the host needs, and whether any op has no count.
      .def("overheads",
           [](const ProfilePtr& self) {
             const follow::Profile& profile = self->profile;
             return std::tuple(profile.fixed_cost, profile.host_cost, profile.has_unknown_costs);
           })
      .def("writes_inputs", [](const ProfilePtr& self) { return self->profile.writes_inputs; })
      // For each module, where its first call begins and ends; -1 if it was not called.
      .def("calls",
           [](const ProfilePtr& self) {
             return c10::fmap(self->profile.calls, [](const auto& call) {
               return as_numbers(Cuts{call.first, call.second});
             });
           })
      // The reason, which is empty if there is none, and the tensor of the state or -1.
      .def("obstacle_at",
           [](const ProfilePtr& self, int64_t position) {
             const auto* found = self->profile.obstacle_at(position);
             return found == nullptr
                        ? std::tuple(std::string(), int64_t{-1})
                        : std::tuple(found->reason, static_cast<int64_t>(found->state));
           })
      // For each tensor of the state, the stages that use it.
      .def("users",
           [](const ProfilePtr& self, const Numbers& cuts) {
             return c10::fmap(self->profile.uses, [&](const auto& uses) {
               return as_numbers(follow::stages_at(uses, {cuts.begin(), cuts.end()}));
             });
           })
      // For each value that crosses a cut: its op, module and bytes, and its writer and readers.
      .def("crossings", [](const ProfilePtr& self, const Numbers& cuts) {
        std::vector<std::tuple<std::string, int64_t, int64_t, Numbers>> all;
        for (const follow::Profile::Value& value : self->profile.values) {
          Cuts positions = value.uses;
          positions.insert(positions.begin(), value.made);
          const Cuts stages = follow::stages_at(positions, {cuts.begin(), cuts.end()});
          if (stages.size() > 1) {
            all.emplace_back(value.op, value.module, value.bytes, as_numbers(stages));
          }
        }
        return all;
      });
}

void define_walk(torch::Library& m) {
  m.class_<WalkObject>("_Walk")
      .def(torch::init<>())
      .def("begin",
           [](const WalkPtr& self, const LayoutPtr& layout) {
             self->check_may_begin();
             self->walker = std::make_unique<follow::Walker>(self->layout.emplace(layout->layout));
           })
      .def("begin_survey",
           [](const WalkPtr& self, const LayoutPtr& layout, const Tensors& inputs, int64_t modules,
              const UndoPtr& undo) {
             constexpr int64_t kMostModules = 1 << 24;
             TORCH_CHECK_VALUE(modules >= 0 && modules <= kMostModules,
                               "crosslane.Pipeline: a model cannot have ", modules, " modules");
             self->check_may_begin();
             self->undo = undo->undo;
             self->walker = std::make_unique<follow::Survey>(self->layout.emplace(layout->layout),
                                                             inputs, modules, *self->undo);
           })
      .def("count_memory",
           [](const WalkPtr& self, bool drops_saved) { self->survey().count_memory(drops_saved); })
      .def("has_missed_saved",
           [](const WalkPtr& self) { return self->survey().has_missed_saved(); })
      .def("begin_pause",
           [](const WalkPtr& self) {
             self->check_may_begin();
             self->pause.emplace(Observer::Role::kRewriter, nullptr);
           })
      // Compiled code is guarded by the keys, which differ with recompute.
      .def("begin_unobserved",
           [](const WalkPtr& self) {
             self->check_may_begin();
             if (follow::Mover* mover = follow::Mover::current()) {
               mover->note_compiled_block();
             }
             self->unobserved.emplace(c10::DispatchKeySet({kObserverKey, kKernelObserverKey}));
           })
      .def("end",
           [](const WalkPtr& self) {
             TORCH_CHECK(self->thread == std::this_thread::get_id(),
                         "crosslane.Pipeline: a walk must end on the thread where it began");
             self->walker.reset();
             self->pause.reset();
             self->unobserved.reset();
           })
      .def("begin_module",
           [](const WalkPtr& self, int64_t number, bool is_leaf, const Tensors& arguments) {
             self->survey().begin_module(number, is_leaf, arguments);
           })
      .def("end_module", [](const WalkPtr& self) { self->survey().end_module(); })
      .def("profile",
           [](const WalkPtr& self, const Tensors& outputs) {
             auto made = c10::make_intrusive<ProfileObject>();
             made->profile = self->survey().finish(outputs);
             return made;
           })
      .def_static("count_scalars",
                  []() -> int64_t {
                    const follow::Mover* mover = follow::Mover::current();
                    return mover == nullptr ? 0 : static_cast<int64_t>(mover->count_scalars());
                  })
      .def_static("begin_graph",
                  [](int64_t id, const Tensors& inputs, const Tensors& written) {
                    if (follow::Mover* mover = follow::Mover::current()) {
                      mover->begin_graph(id, inputs, written);
                    }
                  })
      .def_static("end_graph",
                  [] {
                    if (follow::Mover* mover = follow::Mover::current()) {
                      mover->end_graph();
                    }
                  })
      .def_static("enter", [](int64_t stage, const Tensors& arguments) {
        follow::Mover* mover = follow::Mover::current();
        return mover == nullptr ? arguments : mover->enter(stage, arguments);
      });
}

}  // namespace

void define_following(torch::Library& m) {
  // Each stage gets a share of the total in proportion to its room.
  m.def("_choose_cuts(float[] sizes_before, float total, float[] rooms) -> int[]",
        [](const std::vector<double>& sizes, double total, const std::vector<double>& rooms) {
          TORCH_CHECK_VALUE(
              !rooms.empty() && std::ranges::all_of(rooms, [](double room) { return room > 0; }),
              "crosslane.Pipeline: cuts need a stage, and some room in each");
          const auto boundaries =
              c10::fmap(sizes, [](double size) { return follow::Boundary{size, 0}; });
          return as_numbers(
              follow::choose_cuts(boundaries, {total, 0}, rooms.size(),
                                  [&](size_t stage, const auto& begin, const auto& end) {
                                    return (end.cost - begin.cost) / rooms[stage];
                                  }));
        });

  m.class_<LayoutObject>("_Layout")
      .def(torch::init<Names, Tensors, Numbers>())
      .def("add_copy", [](const LayoutPtr& self, const at::Tensor& original, int64_t stage,
                          const at::Tensor& copy) { self->layout.add_copy(original, stage, copy); })
      .def("add_window", [](const LayoutPtr& self, const at::Tensor& original,
                            int64_t stage) { self->layout.add_window(original, stage); })
      .def("set_fake", [](const LayoutPtr& self) { self->layout.set_fake(); });
  m.class_<UndoObject>("_Undo").def(torch::init<Tensors>()).def("restore", [](const UndoPtr& self) {
    return self->undo->restore();
  });
  define_profile(m);
  define_walk(m);

  m.class_<FollowingObject>("_Following")
      .def(torch::init(
          [](const LayoutPtr& layout, int64_t rows, const std::optional<UndoPtr>& undo) {
            TORCH_CHECK_VALUE(rows >= 0 && rows <= static_cast<int64_t>(Following::Rows::kTrial),
                              "crosslane.Pipeline: there is no way ", rows, " to follow rows");
            auto made = c10::make_intrusive<FollowingObject>();
            made->following = std::make_shared<Following>(
                layout->layout, static_cast<Following::Rows>(rows), undo ? (*undo)->undo : nullptr);
            return made;
          }))
      .def("coupling", [](const FollowingPtr& self) { return self->following->coupling(); })
      // The hashes of the ops, the reads and the formula; its outputs' positions; its numbers.
      .def("seen",
           [](const FollowingPtr& self, int64_t micro_batch) {
             const auto& [scalars, ops, reads, epsilon, extents] = seen_in(self, micro_batch);
             return std::tuple(as_numbers(std::vector{ops, reads, scalars.formula.hash()}),
                               scalars.positions, scalars.formula.numbers());
           })
      .def("extents",
           [](const FollowingPtr& self, int64_t micro_batch) {
             const auto& extents = seen_in(self, micro_batch).extents;
             return std::vector<std::tuple<std::string, int64_t>>(extents.begin(), extents.end());
           })
      .def("factors", [](const FollowingPtr& self) { return self->following->factors(); })
      .def("has_graphs",
           [](const FollowingPtr& self) { return self->following->has_graphs.load(); })
      .def("epsilon", [](const FollowingPtr& self) { return seen_in(self, 0).epsilon; })
      // For each of the leaves' tensors: its kind, elements and magnitude.
      .def("leaves",
           [](const FollowingPtr& self, int64_t micro_batch) {
             return c10::fmap(seen_in(self, micro_batch).scalars.formula.leaves(),
                              [](const follow::Term* term) {
                                return std::tuple(static_cast<int64_t>(term->kind), term->elements,
                                                  term->magnitude);
                              });
           })
      .def("watched_leaves",
           [](const FollowingPtr& self, int64_t micro_batch) {
             return seen_in(self, micro_batch).scalars.leaves;
           })
      .def("join",
           [](const FollowingPtr& self, const std::vector<Tensors>& parts) {
             return seen_in(self, 0).scalars.formula.join(parts);
           })
      .def("evaluate",
           [](const FollowingPtr& self, const Tensors& leaves, const std::vector<double>& numbers) {
             return seen_in(self, 0).scalars.formula.evaluate(leaves, numbers);
           });
}

}  // namespace crosslane::plugin
