#include "history.h"

#include <iterator>

namespace crosslane::sim {
namespace {

constexpr std::string_view kAllocation = "allocation";

void require_order(const Use& earlier, const Use& later, RaceKind kind) {
  if (!runs_before(earlier.stamp, later.stamp.stream)) {
    report({earlier.op == kAllocation ? RaceKind::BlockReuse : kind, earlier, later});
  }
}

}  // namespace

History::History(size_t nbytes, StreamKey owner) {
  const Span untouched{{kAllocation, last_op_on(owner)}, {}};
  spans_ = {{0, untouched}, {nbytes, untouched}};
}

void History::record(size_t begin, size_t end, Access access, const Use& use) {
  const auto first = split_at(begin);
  const auto last = split_at(end);
  for (auto at = first; at != last; ++at) {
    Span& span = at->second;
    if (access == Access::Read) {
      require_order(span.write, use, RaceKind::ReadAfterWrite);
      std::erase_if(span.reads,
                    [&](const Use& read) { return read.stamp.stream == use.stamp.stream; });
      span.reads.push_back(use);
    } else {
      require_order(span.write, use, RaceKind::WriteAfterWrite);
      for (const Use& read : span.reads) {
        require_order(read, use, RaceKind::WriteAfterRead);
      }
    }
  }
  if (access == Access::Write && first != last) {
    first->second = Span{use, {}};
    spans_.erase(std::next(first), last);
  }
}

std::vector<Use> History::last_uses() const {
  std::vector<Use> uses;
  for (const auto& [offset, span] : spans_) {
    uses.push_back(span.write);
    uses.insert(uses.end(), span.reads.begin(), span.reads.end());
  }
  return uses;
}

History::Spans::iterator History::split_at(size_t offset) {
  const auto containing = std::prev(spans_.upper_bound(offset));
  return spans_.try_emplace(offset, containing->second).first;
}

}  // namespace crosslane::sim
