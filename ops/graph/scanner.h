#pragma once

#include <c10/core/Scalar.h>

#include <string>
#include <string_view>

namespace crosslane::graph {

/// Reads the tokens of a body's text, never going back. White space only separates them.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  /// Throws a ValueError with the line and column of the last token looked at.
  [[noreturn]] void fail(const std::string& problem) const;
  void require(bool holds, const char* problem) const {
    if (!holds) {
      fail(problem);
    }
  }

  /// The next character, or 0 at the end.
  char peek();
  bool at_end();
  bool accept(char mark);
  void expect(char mark);
  /// A word is a name or a number. It is empty if something else comes next.
  std::string_view word();
  bool accept(std::string_view expected);

  int64_t integer();
  /// An integer, a real or complex number, True or False.
  c10::Scalar number();
  c10::ScalarType dtype();
  std::string quoted();

  /// Calls `item` for each of the items between two marks, which commas separate.
  template <typename Item>
  void list(char open, char close, const Item& item) {
    expect(open);
    if (accept(close)) {
      return;
    }
    do {
      item();
    } while (accept(','));
    expect(close);
  }

 private:
  double real();

  std::string_view text_;
  size_t next_ = 0;
  size_t token_ = 0;
};

}  // namespace crosslane::graph
