// A program as versioned text. docs/map-format.md is the grammar.
#pragma once

#include <string>
#include <string_view>

#include "graph/program.h"

namespace crosslane::graph {

/// Throws if the program holds a value that the format cannot.
std::string print(const Program& program);

/// Throws, with the line and column, unless the text is a body that this build can run.
std::shared_ptr<const Program> parse(std::string_view text);

/// `parse`, remembering the bodies that were used last.
std::shared_ptr<const Program> parse_cached(std::string_view text);

struct CacheUse {
  size_t bodies;
  size_t bytes;
};
constexpr CacheUse kCacheLimit{256, 2 * kMaxTextBytes};
CacheUse cache_use();

}  // namespace crosslane::graph
