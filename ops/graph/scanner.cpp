#include "graph/scanner.h"

#include <algorithm>
#include <charconv>

namespace crosslane::graph {
namespace {

bool is_in_word(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' ||
         c == ':' || c == '.' || c == '-' || c == '+';
}

template <typename Number>
bool read_whole(std::string_view word, Number& number) {
  const char* end = std::to_address(word.end());
  const auto [stop, error] = std::from_chars(std::to_address(word.begin()), end, number);
  return error == std::errc() && stop == end;
}

}  // namespace

void Scanner::fail(const std::string& problem) const {
  const std::string_view before = text_.substr(0, token_);
  const size_t line_start = before.rfind('\n') + 1;  // Wraps to 0 on the first line.
  C10_THROW_ERROR(ValueError,
                  c10::str("crosslane.map: line ", std::ranges::count(before, '\n') + 1,
                           ", column ", token_ - line_start + 1, " of the body: ", problem));
}

char Scanner::peek() {
  next_ = std::min(text_.find_first_not_of(" \t\r\n", next_), text_.size());
  token_ = next_;
  return next_ < text_.size() ? text_[next_] : '\0';
}

bool Scanner::at_end() {
  peek();
  return next_ == text_.size();
}

bool Scanner::accept(char mark) {
  const bool found = peek() == mark;
  next_ += found ? 1 : 0;
  return found;
}

void Scanner::expect(char mark) {
  if (!accept(mark)) {
    fail(c10::str("expected '", mark, "'"));
  }
}

std::string_view Scanner::word() {
  peek();
  while (next_ < text_.size() && is_in_word(text_[next_])) {
    ++next_;
  }
  return text_.substr(token_, next_ - token_);
}

bool Scanner::accept(std::string_view expected) {
  peek();
  const size_t end = next_ + expected.size();
  if (!text_.substr(next_).starts_with(expected) ||
      (end < text_.size() && is_in_word(text_[end]))) {
    return false;
  }
  next_ = end;
  return true;
}

int64_t Scanner::integer() {
  int64_t value = 0;
  require(read_whole(word(), value), "expected an integer");
  return value;
}

double Scanner::real() {
  double value = 0;
  require(read_whole(word(), value), "expected a number");
  return value;
}

c10::Scalar Scanner::number() {
  if (accept("complex")) {
    expect('(');
    const double real_part = real();
    expect(',');
    const double imaginary_part = real();
    expect(')');
    return c10::complex<double>(real_part, imaginary_part);
  }
  const std::string_view text = word();
  if (text == "True" || text == "False") {
    return text == "True";
  }
  if (int64_t whole = 0; read_whole(text, whole)) {
    return whole;
  }
  next_ = token_;
  return real();
}

c10::ScalarType Scanner::dtype() {
  const auto& by_name = c10::getStringToDtypeMap();
  const auto found = by_name.find(std::string(word()));
  require(found != by_name.end(), "expected a dtype");
  return found->second;
}

std::string Scanner::quoted() {
  expect('"');
  std::string value;
  while (next_ < text_.size() && text_[next_] != '"') {
    next_ += text_[next_] == '\\' && next_ + 1 < text_.size() ? 1 : 0;
    value += text_[next_++];
  }
  require(next_ < text_.size(), "this string does not end");
  ++next_;
  return value;
}

}  // namespace crosslane::graph
