#include "packed/updates.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include "core/dispatch.h"

namespace crosslane::kernels {
namespace {

class Update {
 public:
  Update(const at::Tensor& component, std::string_view how, std::string_view who)
      : component_(component), how_(how), who_(who) {}

  std::string prefix() const { return c10::str("crosslane.PackedVariable.", how_, ": "); }

  /// The operand as the component's dtype and device, in `shape`, and not in its memory.
  at::Tensor operand(const at::Tensor& given, c10::SymIntArrayRef shape) const {
    TORCH_CHECK_TYPE(c10::canCast(given.scalar_type(), component_.scalar_type()), prefix(), who_,
                     " is ", component_.scalar_type(), " and cannot take ", given.scalar_type(),
                     " values; convert them first");
    TORCH_CHECK_VALUE(at::is_expandable_to(given.sym_sizes(), shape), prefix(), "the values have ",
                      "shape ", given.sym_sizes(), " but ", who_, " needs ", shape);
    const bool overlaps = given.has_storage() && given.is_alias_of(component_);
    return given.to(component_.device(), component_.scalar_type(), /*non_blocking=*/false, overlaps)
        .expand_symint(shape);
  }

  at::Tensor rows(const at::Tensor& indices) const {
    TORCH_CHECK_VALUE(component_.dim() > 0, prefix(), who_,
                      " is 0-dim and has no rows; use assign");
    TORCH_CHECK_TYPE(at::isIntegralType(indices.scalar_type(), /*includeBool=*/false), prefix(),
                     "the indices are ", indices.scalar_type(), "; they must be integers");
    // A graph cannot read values; there, ATen's kernels check the range.
    if (!is_traced() && !indices.is_meta() && indices.numel() > 0) {
      const auto [least, most] = at::aminmax(indices);
      const at::Tensor range = at::stack({least, most}).to(at::kCPU, at::kLong);
      for (const int64_t index : at::IntArrayRef(range.const_data_ptr<int64_t>(), 2)) {
        TORCH_CHECK_INDEX(index >= 0 && index < component_.size(0), prefix(), "index ", index,
                          " is out of range for ", who_, ", which has ", component_.size(0),
                          " rows");
      }
    }
    return indices.to(component_.device(), at::kLong).reshape(-1);
  }

 private:
  const at::Tensor& component_;
  std::string_view how_;
  std::string_view who_;
};

/// Each row's index, repeated over the elements of the row, as scatter_reduce takes it.
at::Tensor per_element(const at::Tensor& rows, const at::Tensor& updates) {
  std::vector<int64_t> shape(updates.dim(), 1);
  shape[0] = -1;
  return rows.view(shape).expand_as(updates);
}

/// For each index, the position of the last one that equals it.
at::Tensor last_occurrences(const at::Tensor& component, const at::Tensor& rows) {
  const at::Tensor positions = at::ones_like(rows).cumsum(0) - 1;
  return rows.new_zeros_symint({component.sym_size(0)})
      .scatter_reduce(0, rows, positions, "amax")
      .index_select(0, rows);
}

void divide_rows(const at::Tensor& component, const at::Tensor& rows, const at::Tensor& updates) {
  const bool integral = at::isIntegralType(component.scalar_type(), /*includeBool=*/true);
  // The product of a row's divisors may overflow a type in which the quotient does not.
  const at::Tensor wide =
      updates.to(integral ? at::kLong : at::promote_types(updates.scalar_type(), at::kDouble));
  const at::Tensor groups = last_occurrences(component, rows);
  const at::Tensor divisors = at::ones_like(wide, at::MemoryFormat::Contiguous)
                                  .scatter_reduce(0, per_element(groups, wide), wide, "prod")
                                  .index_select(0, groups);
  const at::Tensor quotients =
      at::div(component.index_select(0, rows), divisors,
              integral ? std::optional<std::string_view>("trunc") : std::nullopt);
  component.index_copy_(0, rows, quotients.to(component.scalar_type()));
}

}  // namespace

void packed_assign(const at::Tensor& component, std::string_view how, const at::Tensor& value,
                   std::string_view who) {
  const at::NoGradGuard no_grad;
  const Update update(component, how, who);
  const at::Tensor operand = update.operand(value, component.sym_sizes());
  if (how == "assign") {
    component.copy_(operand);
  } else if (how == "assign_add") {
    component.add_(operand);
  } else {
    TORCH_CHECK_VALUE(how == "assign_sub", update.prefix(), "there is no such update");
    component.sub_(operand);
  }
}

void packed_scatter(const at::Tensor& component, std::string_view how, const at::Tensor& indices,
                    const at::Tensor& updates, std::string_view who) {
  const at::NoGradGuard no_grad;
  const Update update(component, how, who);
  const at::Tensor rows = update.rows(indices);
  std::vector<c10::SymInt> given = indices.sym_sizes().vec();
  std::vector<c10::SymInt> flat{rows.sym_size(0)};
  for (const c10::SymInt& size : component.sym_sizes().slice(1)) {
    given.push_back(size);
    flat.push_back(size);
  }
  const at::Tensor values = update.operand(updates, given).reshape_symint(flat);

  if (how == "scatter_add" || how == "scatter_sub") {
    component.index_add_(0, rows, how == "scatter_add" ? values : values.neg());
  } else if (how == "scatter_mul" || how == "scatter_min" || how == "scatter_max") {
    const char* bound = how == "scatter_min" ? "amin" : "amax";
    component.scatter_reduce_(0, per_element(rows, values), values,
                              how == "scatter_mul" ? "prod" : bound);
  } else if (how == "scatter_div") {
    divide_rows(component, rows, values);
  } else {
    TORCH_CHECK_VALUE(how == "scatter_update", update.prefix(), "there is no such update");
    // Repeated indices all write the last one's row, so the order of the writes does not matter.
    component.index_copy_(0, rows, values.index_select(0, last_occurrences(component, rows)));
  }
}

}  // namespace crosslane::kernels
