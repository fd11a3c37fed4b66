// ATen/functorch/Interpreter.h includes nlohmann's JSON library, which torch does not ship. It
// needs it only in inline functions that we never call, so declarations are enough.
#pragma once

#include <string>

namespace nlohmann {

class json {
 public:
  json();
  template <typename T>
  explicit json(const T& value);
  static json parse(const std::string& text);
  std::string dump() const;
  template <typename T>
  T get() const;
};

}  // namespace nlohmann
