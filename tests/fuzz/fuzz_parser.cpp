// Any text is refused with its position, or else is a program that survives being stored again.

#include <c10/util/Logging.h>

#include <cstdlib>
#include <iostream>

#include "graph/text.h"

namespace {

namespace graph = crosslane::graph;

void require(bool holds, std::string_view property, std::string_view evidence) {
  if (!holds) {
    std::cerr << "Broken: " << property << '\n' << evidence << '\n';
    std::abort();
  }
}

std::shared_ptr<const graph::Program> parse_or_refuse(std::string_view text) {
  try {
    return graph::parse(text);
  } catch (const c10::ValueError& error) {
    const std::string_view message = error.what_without_backtrace();
    require(message.starts_with("crosslane.map: line "), "a refusal gives its position", message);
    return nullptr;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  // Most inputs are refused, and a backtrace for each would take most of the time.
  c10::SetStackTraceFetcher([] { return std::string(); });
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto program = parse_or_refuse({reinterpret_cast<const char*>(data), size});
  if (program) {
    require(program->differentiable_inputs().size() == program->inputs.size(),
            "each input is differentiable or not", "");
    const std::string printed = graph::print(*program);
    require(graph::print(*graph::parse(printed)) == printed, "printed text reads back", printed);
  }
  return 0;
}
