#include "follow/survey.h"

#include "follow/indices.h"
#include "follow/no_chance.h"

namespace crosslane::follow {
namespace {

CostModel model_for(const std::vector<Lane>& lanes) {
  const auto found =
      std::ranges::find_if(lanes, [](const Lane& lane) { return !lane.device().is_cpu(); });
  return CostModel::of(found == lanes.end() ? c10::kCPU : found->device().type());
}

}  // namespace

Survey::Survey(const Layout& layout, at::TensorList inputs, size_t modules, Undo& undo)
    : Walker(layout),
      model_(model_for(layout.lanes())),
      undo_(undo),
      is_state_written_(layout.size()) {
  profile_.uses.resize(layout.size());
  profile_.calls.resize(modules, {kNowhere, kNowhere});
  for (const at::Tensor& input : inputs) {
    if (Memory* memory = input.defined() ? memory_of(input) : nullptr) {
      memory->is_input = true;
    }
  }
}

void Survey::count_memory(bool drops_saved) {
  TORCH_CHECK(position() == 0 && !memory_, "crosslane.Pipeline: this survey has begun already");
  memory_.emplace(layout_, regions_, drops_saved);
}

void Survey::end_position(at::TensorList results, double cost) {
  profile_.costs.push_back(cost);
  nodes_after_.push_back(at::sequence_number::peek());
  if (memory_) {
    memory_->end_position(results);
  }
}

double Survey::cost_per_byte(const std::vector<Lane>& lanes) {
  const bool is_one_device =
      std::ranges::count(lanes, lanes[0].device(), &Lane::device) == std::ssize(lanes);
  return is_one_device ? 0 : model_for(lanes).per_byte_sent;
}

Survey::Memory* Survey::memory_of(const at::Tensor& tensor) {
  const void* id = torch_private::storage_id_of(tensor);
  if (id == nullptr) {
    return nullptr;
  }
  Memory*& memory = by_storage_[id];
  if (memory == nullptr) {
    memory = &memories_.emplace_back();
    storages_.push_back(torch_private::weak_storage_of(tensor));
  }
  return memory;
}

at::Tensor Survey::copy_to(const at::Tensor& tensor, c10::Device device) {
  const Scope uncounted(Role::kKernels, nullptr);
  at::Tensor copy = Walker::copy_to(tensor, device);
  if (memory_) {
    memory_->note_copy(copy, tensor);
  }
  Memory* memory = memory_of(tensor);
  if (memory != nullptr && memory_of(copy) != nullptr) {
    by_storage_[torch_private::storage_id_of(copy)] = memory;
    const auto earlier = originals_.find(torch_private::id_of(tensor));
    originals_.emplace(torch_private::id_of(copy), earlier != originals_.end()
                                                       ? earlier->second
                                                       : torch_private::id_of(tensor));
    copies_seen_.emplace_back(copy.getIntrusivePtr());
  }
  return copy;
}

void Survey::add_landmark(at::TensorList arguments) {
  if (std::ranges::any_of(open_, &OpenModule::is_leaf) || !regions_.may_cut(arguments)) {
    profile_.stretches.push_back(
        {position() - 1, position(), "it is inside a checkpoint, a Function or a transform"});
  } else {
    profile_.landmarks.push_back(position());
  }
}

void Survey::begin_module(size_t number, bool is_leaf, const Tensors& arguments) {
  TORCH_CHECK_VALUE(
      number < profile_.calls.size() && std::ranges::all_of(arguments, &at::Tensor::defined),
      "crosslane.Pipeline: the survey has no such module, or one of its tensors is None");
  if (profile_.calls[number].first == kNowhere) {
    profile_.calls[number].first = position();
    add_landmark(arguments);
  }
  for (const at::Tensor& argument : arguments) {
    if (layout_.find(argument) == nullptr) {
      note_use(argument, /*is_written=*/false);
    }
  }
  open_.push_back({number, is_leaf});
  end_position({}, 0);
}

void Survey::end_module() {
  TORCH_CHECK_VALUE(!open_.empty(), "crosslane.Pipeline: the survey is in no module");
  size_t& end = profile_.calls[open_.back().number].second;
  end = std::min(end, position() - 1);
  open_.pop_back();
}

bool Survey::note_use(const at::Tensor& tensor, bool is_written) {
  if (const Layout::Entry* entry = entry_of(tensor)) {
    if (is_written) {
      is_state_written_[entry->number] = true;
      undo_.remember(entry->tensor);
    }
    profile_.uses[entry->number].push_back(position());
    return profile_.uses[entry->number].size() == 1;
  }
  Memory* memory = memory_of(tensor);
  if (memory == nullptr) {
    return false;
  }
  if (memory->value != kNowhere) {
    profile_.values[memory->value].uses.push_back(position());
  } else if (is_written && !is_in_graph_) {
    profile_.writes_inputs |= memory->is_input;
    undo_.remember(tensor);
  }
  if (is_written) {
    memory->writes.push_back(position());
  }
  const auto original = originals_.find(torch_private::id_of(tensor));
  for (Handle& handle : memory->handles) {
    if (torch_private::id_of(handle.tensor) ==
        (original != originals_.end() ? original->second : torch_private::id_of(tensor))) {
      handle.last_use = position();
    }
  }
  return false;
}

void Survey::note_graph(size_t /*id*/, const Tensors& /*inputs*/, const Tensors& written) {
  for (const at::Tensor& tensor : written) {
    note_use(tensor, /*is_written=*/true);
  }
  end_position({}, 0);
}

void Survey::note_result(const at::Tensor& result, std::string_view op) {
  const bool is_new = !by_storage_.contains(torch_private::storage_id_of(result));
  Memory* memory = entry_of(result) == nullptr ? memory_of(result) : nullptr;
  if (memory == nullptr) {
    return;
  }
  if (is_new) {
    memory->value = profile_.values.size();
    profile_.values.push_back({position(), bytes_of(result), std::string(op),
                               open_.empty() ? kNowhere : open_.back().number});
  }
  const auto is_it = [&](const Handle& handle) {
    return torch_private::id_of(handle.tensor) == torch_private::id_of(result);
  };
  if (!originals_.contains(torch_private::id_of(result)) &&
      std::ranges::none_of(memory->handles, is_it)) {
    memory->handles.push_back(
        {torch_private::WeakTensor(result.getIntrusivePtr()), position(), position()});
  }
}

void Survey::execute(OpCall& call) {
  Tensors arguments;
  bool meets_state = false;
  double bytes_of_state = 0;
  call.for_each_tensor([&](const at::Tensor& tensor, uint64_t bit) {
    meets_state |= note_use(tensor, (call.facts.written & bit) != 0);
    arguments.push_back(tensor);
    bytes_of_state += entry_of(tensor) != nullptr && !call.facts.is_view ? bytes_of(tensor) : 0;
  });
  if (meets_state) {
    add_landmark(arguments);
  }
  if (const auto node = torch_private::get_current_node();
      node && torch_private::get_current_graph_task_id() != graph_task_) {
    const auto maker = std::ranges::upper_bound(nodes_after_, node->sequence_nr());
    profile_.stretches.push_back({static_cast<size_t>(maker - nodes_after_.begin()), position(),
                                  "the model's own backward pass runs across it"});
  }
  if (!layout_.is_fake()) {
    check_indices(call);
  }
  run_without_chance(call, [&] { run(call); });

  const Tensors results = call.results();
  for (const at::Tensor& result : results) {
    note_result(result, call.facts.name);
  }
  if (std::ranges::any_of(arguments, &at::Tensor::is_floating_point)) {
    regions_.note_op(arguments);
  }
  // Backward costs twice what forward does.
  const bool trains =
      regions_.is_in_function() || std::ranges::any_of(results, &at::Tensor::requires_grad);
  profile_.fixed_cost += fixed_cost_of(call.facts.name, bytes_of_state, model_) / (trains ? 1 : 3);
  profile_.host_cost += model_.per_call / 3;
  profile_.has_unknown_costs |=
      !call.op.schema().name().starts_with("aten::") || regions_.is_in_function();
  end_position(results, cost_of(call.facts.name, arguments, results, model_) / (trains ? 1 : 3));
}

Profile Survey::finish(at::TensorList outputs) {
  for (const at::Tensor& output : outputs) {
    if (output.defined() && layout_.find(output) == nullptr) {
      note_use(output, /*is_written=*/false);
    }
  }
  for (size_t number = 0; number < layout_.size(); ++number) {
    if (const std::vector<size_t>& uses = profile_.uses[number]; is_state_written_[number]) {
      profile_.stretches.push_back(
          {uses.front(), uses.back(), "is updated, and used on both sides", number});
    }
  }
  // Copies of two views of one tensor would not see each other's writes.
  for (const Memory& memory : memories_) {
    for (size_t index = memory.value == kNowhere ? 0 : 1; index < memory.handles.size(); ++index) {
      const Handle& view = memory.handles[index];
      if (const auto write = std::ranges::upper_bound(memory.writes, view.made);
          write != memory.writes.end() && *write <= view.last_use) {
        profile_.stretches.push_back(
            {view.made, view.last_use,
             "two views of a tensor would cross before one is written to"});
      }
    }
  }
  if (memory_) {
    profile_.allocations = memory_->finish(outputs);
  }
  return profile_;
}

}  // namespace crosslane::follow
