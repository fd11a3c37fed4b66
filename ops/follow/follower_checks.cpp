// What a micro-batch does that involves the others.
#include "core/plain.h"
#include "follow/follower.h"
#include "graph/constants.h"

namespace crosslane::follow {
namespace {

bool is_grouping(const OpCall& call) {
  const std::string_view name = call.facts.name;
  const bool adds_up = name.starts_with("index_add") || name.starts_with("index_reduce") ||
                       name.starts_with("scatter_add") || name.starts_with("scatter_reduce");
  return adds_up && call.argument("dim")->isInt() && call.argument("dim")->toInt() == 0;
}

}  // namespace

bool Follower::has_rows(const at::Tensor& tensor) {
  if (const std::optional<Origin> origin = following_.origin_of(tensor)) {
    return origin->has_rows;
  }
  return tensor.dim() > 0 && layout_.find(tensor) == nullptr;
}

/// What an earlier micro-batch left is fine, if a loop over them would have found it there too.
void Follower::check_other_micro_batch(const at::Tensor& tensor, const Origin& origin) {
  const bool is_in_order = origin.micro_batch < micro_batch_ &&
                           (origin.stage <= stage_ || step_.stages.one_forward_at_a_time);
  const bool is_usable = is_in_order && (tensor.is_leaf() || !builds_graph_);
  if (!is_usable && following_.rows > Following::Rows::kWatched) {
    following_.couple("the model keeps a tensor from one call to the next");
  }
  TORCH_CHECK(is_usable, "crosslane.Pipeline: micro-batch ", micro_batch_,
              " uses a tensor of shape ", tensor.sizes(), " that micro-batch ", origin.micro_batch,
              " made, and left in an attribute or a global; pass it as an argument or a result, ",
              "or use chunks=1");
}

void Follower::check_write(const at::Tensor& tensor) {
  if (following_.rows <= Following::Rows::kWatched) {
    return;
  }
  const std::optional<Origin> origin = following_.origin_of(tensor);
  // Compiled code and transforms make tensors that no op is seen to.
  const bool is_own =
      origin ? origin->micro_batch == micro_batch_
             : layout_.find(tensor) == nullptr && (is_in_graph_ || !tensor.is_leaf() ||
                                                   torch_private::storage_id_of(tensor) == nullptr);
  if (!is_own) {
    following_.couple("the model writes to a buffer, a parameter or an input");
    if (following_.undo) {
      following_.undo->remember(tensor);
    }
  }
}

/// Another graph may do other things with the rows, so it counts as another kind of op.
void Follower::note_graph(size_t id, const Tensors& inputs, const Tensors& written) {
  ops_.insert(id);
  following_.has_graphs = true;
  for (const at::Tensor& tensor : inputs) {
    note_factor(tensor);
  }
  for (const at::Tensor& tensor : written) {
    check_write(tensor);
  }
}

/// The couplings that may be too slight for a check of the numbers to find.
void Follower::check_coupling(const OpCall& call) {
  const std::string_view name = call.facts.name;
  if (call.facts.keeps_statistics && call.is_set("training") &&
      has_rows(call.arguments()[0].toTensor())) {
    following_.couple("batch norm takes statistics over the rows");
  } else if (name.starts_with("embedding") && builds_graph_ && call.is_set("scale_grad_by_freq")) {
    following_.couple("an embedding scales its gradient by the counts in the batch");
  } else if (name.starts_with("masked_scatter") && !has_rows(call.arguments()[2].toTensor())) {
    following_.couple("masked_scatter shares a tensor that is not cut among the rows");
  } else if (is_grouping(call)) {
    const std::optional<Origin> index = following_.origin_of(call.argument("index")->toTensor());
    if (index && index->micro_batch == Origin::kCaller && index->has_rows) {
      following_.couple(c10::str(name, " joins the rows in groups that an input names"));
    }
  }
}

/// Numbers may hide that such an op runs along the rows: by a factor of zero, or a capacity that is
/// not yet reached. Its extent shows it, by growing with them.
void Follower::note_extents(const OpCall& call) {
  const std::string_view name = call.facts.name;
  const c10::IValue* dims = call.argument(is_among(name, {"flip", "roll"}) ? "dims" : "dim");
  if (dims == nullptr || !(dims->isInt() || dims->isIntList()) ||
      !is_among(name, {"mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "logsumexp",
                       "flip", "roll", "cumsum", "softmax", "log_softmax"})) {
    return;
  }
  const at::Tensor& input = call.arguments()[0].toTensor();
  const std::vector<int64_t> along =
      dims->isInt() ? std::vector{dims->toInt()} : dims->toIntVector();
  const bool is_reduction = call.argument("keepdim") != nullptr;
  // Offsets are one row of integers, and a scalar is followed as such.
  if (input.is_nested() || (!input.is_floating_point() && (is_reduction || input.dim() < 2)) ||
      (is_reduction && std::ssize(along) >= input.dim())) {
    return;
  }
  for (const int64_t dim : along) {
    if (-input.dim() <= dim && dim < input.dim()) {
      extents_.emplace(name, input.size(dim));
    }
  }
}

void Follower::note_factors(const OpCall& call) {
  // Integers count positions, and the formula follows scalars.
  bool matters = !call.facts.is_pointwise;
  call.for_each_tensor([&](const at::Tensor& tensor, uint64_t /*bit*/) {
    matters |= tensor.dim() > 0 && tensor.is_floating_point();
  });
  for (size_t index = 0; matters && index < call.arguments().size(); ++index) {
    if ((call.facts.factors & bit_of(index)) != 0) {
      note_factor(call.arguments()[index]);
    }
  }
}

void Follower::note_factor(const c10::IValue& value) {
  const auto is_at_hand = [&](const at::Tensor& tensor) {
    return graph::is_number(tensor) ||
           (tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
            tensor.numel() == 1 && !tensor.requires_grad() && are_plain(tensor) &&
            !has_rows(tensor));
  };
  c10::Scalar number;
  if (value.isDouble() || value.isInt()) {
    number = value.toScalar();
  } else if (value.isTensor() && is_at_hand(value.toTensor())) {
    const Scope unrecorded(Role::kKernels, nullptr);
    number = value.toTensor().item();
  } else {
    return;
  }
  factors_.emplace_back(place_ += int64_t{1} << 32, std::abs(number.toComplexDouble()));
}

}  // namespace crosslane::follow
