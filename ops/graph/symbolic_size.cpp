#include "graph/symbolic_size.h"

#include <charconv>

namespace crosslane::graph {
namespace {

using Kind = Operand::Kind;
using MaybeOperand = std::optional<Operand>;

MaybeOperand input_size_called(std::string_view name, at::TensorList inputs) {
  for (size_t input = 0; input < inputs.size(); ++input) {
    for (int64_t dim = 0; dim < inputs[input].dim(); ++dim) {
      const c10::SymInt size = inputs[input].sym_size(dim);
      if (size.is_heap_allocated() && c10::str(size) == name) {
        return Operand{.kind = Kind::kSize, .index = input, .dim = dim};
      }
    }
  }
  return std::nullopt;
}

/// C++ sees a symbolic size only as SymPy's printed form, such as "2*s3 + ((s0//4))".
class Formula {
 public:
  Formula(std::string_view text, at::TensorList inputs) : rest_(text), inputs_(inputs) {}

  MaybeOperand read() {
    MaybeOperand formula = sum();
    return rest_.empty() ? formula : std::nullopt;
  }

 private:
  static MaybeOperand combine(Kind kind, MaybeOperand left, MaybeOperand right) {
    if (!left || !right) {
      return std::nullopt;
    }
    return Operand::combine(kind, std::move(*left), std::move(*right));
  }

  static MaybeOperand negated(MaybeOperand term) {
    return combine(Kind::kMultiply, Operand::of(-1), std::move(term));
  }

  bool accept(std::string_view token) {
    const bool found = rest_.starts_with(token);
    rest_.remove_prefix(found ? token.size() : 0);
    return found;
  }

  MaybeOperand sum() {
    MaybeOperand total = accept("-") ? negated(product()) : product();
    while (true) {
      if (accept(" + ")) {
        total = combine(Kind::kAdd, std::move(total), product());
      } else if (accept(" - ")) {
        total = combine(Kind::kAdd, std::move(total), negated(product()));
      } else {
        return total;
      }
    }
  }

  MaybeOperand product() {
    MaybeOperand total = factor();
    while (true) {
      if (accept("*")) {
        total = combine(Kind::kMultiply, std::move(total), factor());
      } else if (accept("//")) {
        total = combine(Kind::kFloorDivide, std::move(total), factor());
      } else {
        return total;
      }
    }
  }

  MaybeOperand factor() {
    const MaybeOperand base = atom();
    return accept("**2") ? combine(Kind::kMultiply, base, base) : base;
  }

  MaybeOperand atom() {
    if (accept("(")) {
      MaybeOperand inner = sum();
      return accept(")") ? inner : std::nullopt;
    }
    const std::string name(rest_.substr(0, rest_.find_first_of(" ()*/,")));
    rest_.remove_prefix(name.size());
    int64_t number = 0;
    const char* end = name.data() + name.size();
    if (!name.empty() && std::from_chars(name.data(), end, number).ptr == end) {
      return Operand::of(number);
    }
    return input_size_called(name, inputs_);
  }

  std::string_view rest_;
  at::TensorList inputs_;
};

}  // namespace

Operand size_operand(const c10::SymInt& size, at::TensorList inputs) {
  if (const auto known = size.maybe_as_int()) {
    return Operand::of(*known);
  }
  const std::string text = c10::str(size);
  MaybeOperand operand = input_size_called(text, inputs);
  if (!operand) {
    operand = Formula(text, inputs).read();
  }
  return operand ? *operand : Operand::of(size.guard_int(__FILE__, __LINE__));
}

}  // namespace crosslane::graph
