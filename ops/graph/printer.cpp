#include <charconv>
#include <sstream>

#include "graph/constants.h"
#include "graph/text.h"

namespace crosslane::graph {
namespace {

using Kind = Operand::Kind;

class Printer {
 public:
  std::string text_of(const Program& program) {
    out_.imbue(std::locale::classic());
    out_ << "crosslane.body " << kFormatVersion << '\n';
    body(program, 1);
    std::string text = out_.str();
    TORCH_CHECK(text.size() <= kMaxTextBytes, "crosslane.trace_body: the body takes ", text.size(),
                " bytes as text, over the limit of ", kMaxTextBytes,
                "; pass large constants in args, and loop with a nested map");
    return text;
  }

 private:
  template <typename Items, typename Print>
  void list(char open, const Items& items, char close, const Print& print) {
    out_ << open;
    const char* separator = "";
    for (const auto& item : items) {
      out_ << std::exchange(separator, ", ");
      print(item);
    }
    out_ << close;
  }

  void body(const Program& program, int depth) {
    TORCH_CHECK(depth <= kMaxMapDepth, "crosslane.trace_body: maps are nested more than ",
                kMaxMapDepth, " deep; flatten some of the mapped dimensions");
    const std::string indent(size_t{2} * (depth - 1), ' ');
    for (size_t input = 0; input < program.inputs.size(); ++input) {
      out_ << indent << (input < program.slice_count ? "slice $" : "arg $") << input << ' ';
      list('[', program.inputs[input], ']',
           [&](const auto& size) { out_ << (size ? std::to_string(*size) : "?"); });
      out_ << '\n';
    }
    for (const Autocast& setting : program.autocast) {
      out_ << indent << "under ";
      autocast(setting);
      out_ << '\n';
    }
    size_t results = 0;
    for (const Node& node : program.nodes) {
      out_ << indent;
      left_side(node, results);
      if (node.op) {
        call(*node.op, node.operands);
      } else {
        out_ << "map " << (node.chunk_size ? std::to_string(*node.chunk_size) : "None") << ' ';
        tensors(node.operands);
        out_ << " {\n";
        body(*node.body, depth + 1);
        out_ << indent << '}';
      }
      out_ << '\n';
    }
    out_ << indent << "return ";
    tensors(program.outputs);
    out_ << '\n';
  }

  void left_side(const Node& node, size_t& results) {
    for (size_t result = 0; result < node.result_count; ++result) {
      out_ << '%' << results++ << (result + 1 < node.result_count ? ", " : " = ");
    }
    out_ << (node.no_grad ? "no_grad " : "");
    for (const Autocast& setting : node.autocast) {
      autocast(setting);
      out_ << ' ';
    }
  }

  void autocast(const Autocast& setting) {
    out_ << "autocast(\"" << c10::DeviceTypeName(setting.device, /*lower_case=*/true) << "\", "
         << (setting.dtype ? c10::getDtypeNames(*setting.dtype).first : "None") << ')';
  }

  void tensors(const std::vector<Operand>& operands) {
    list('(', operands, ')', [&](const Operand& item) { operand(item); });
  }

  void call(const c10::OperatorHandle& op, const std::vector<Operand>& operands) {
    op_name_ = c10::toString(op.operator_name());
    out_ << op_name_;
    auto formal = op.schema().arguments().begin();
    list('(', operands, ')', [&](const Operand& item) {
      const auto kind = without_optional((formal++)->real_type())->kind();
      if (kind == c10::TypeKind::ScalarTypeType && item.constant.isInt()) {
        out_ << c10::getDtypeNames(item.constant.toScalarType()).first;
      } else {
        operand(item);
      }
    });
  }

  void operand(const Operand& item) {
    switch (item.kind) {
      case Kind::kConstant:
        constant(item.constant);
        return;
      case Kind::kInput:
      case Kind::kResult:
        out_ << (item.kind == Kind::kInput ? '$' : '%') << item.index;
        return;
      case Kind::kList:
        list('[', item.items, ']', [&](const Operand& inner) { operand(inner); });
        return;
      case Kind::kDevice:
        out_ << "device";
        return;
      case Kind::kSize:
        out_ << "size($" << item.index << ", " << item.dim << ')';
        return;
      default:
        out_ << (item.kind == Kind::kAdd ? "add" : item.kind == Kind::kMultiply ? "mul" : "div");
        tensors(item.items);
    }
  }

  void constant(const c10::IValue& value) {
    if (value.isNone()) {
      out_ << "None";
    } else if (value.isScalar()) {
      number(value.toScalar());
    } else if (value.isString() || value.isDevice()) {
      quoted(value.isString() ? value.toStringRef() : value.toDevice().str());
    } else if (value.isList()) {
      list('[', value.toListRef(), ']', [&](const c10::IValue& item) { constant(item); });
    } else if (value.isTensor() && value.toTensor().defined()) {
      tensor(value.toTensor());
    } else {
      TORCH_CHECK(false, "crosslane.trace_body: the body passes a ", value.tagKind(), " to ",
                  op_name_, ", which its text cannot hold; call crosslane.map eagerly");
    }
  }

  void number(const c10::Scalar& value) {
    if (value.isBoolean()) {
      out_ << (value.toBool() ? "True" : "False");
    } else if (value.isComplex()) {
      const auto complex = value.toComplexDouble();
      out_ << "complex";
      list('(', std::array{complex.real(), complex.imag()}, ')', [&](double part) { real(part); });
    } else if (value.isFloatingPoint()) {
      real(value.toDouble());
    } else {
      out_ << value.toLong();
    }
  }

  /// The shortest digits that read back as the same number, and never those of an integer.
  void real(double value) {
    std::array<char, 32> digits{};
    const std::string_view text(digits.data(),
                                std::to_chars(digits.begin(), digits.end(), value).ptr);
    out_ << text << (text.find_first_of(".en") == std::string_view::npos ? ".0" : "");
  }

  void quoted(std::string_view text) {
    out_ << '"';
    for (const char c : text) {
      out_ << (c == '"' || c == '\\' ? "\\" : "") << c;
    }
    out_ << '"';
  }

  void tensor(const at::Tensor& value) {
    if (is_number(value)) {
      number(number_in(value));
      return;
    }
    out_ << "tensor(" << c10::getDtypeNames(value.scalar_type()).first << ", ";
    list('[', value.sizes(), ']', [&](int64_t size) { out_ << size; });
    out_ << ", \"";
    constexpr std::string_view kHex = "0123456789abcdef";
    for (const char byte : bytes_of(value)) {
      out_ << kHex[static_cast<uint8_t>(byte) / 16] << kHex[static_cast<uint8_t>(byte) % 16];
    }
    out_ << "\")";
  }

  std::ostringstream out_;
  std::string op_name_;
};

}  // namespace

std::string print(const Program& program) {
  return Printer().text_of(program);
}

}  // namespace crosslane::graph
