// The last write to each byte of one block, and the reads since.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "findings.h"

namespace crosslane::sim {

enum class Access { Read, Write };

class History {
 public:
  // A new block may be one that earlier work on its stream still uses, so it starts as if that
  // stream's last op had written all of it.
  History(size_t nbytes, StreamKey owner);

  // Reports each earlier use of bytes [begin, end) that conflicts and is not ordered before `use`.
  void record(size_t begin, size_t end, Access access, const Use& use);

  std::vector<Use> last_uses() const;

 private:
  struct Span {
    Use write;
    std::vector<Use> reads;  // The latest of each stream.
  };
  // Each span reaches to the next key. The last key only marks the end of the block.
  using Spans = std::map<size_t, Span>;

  Spans::iterator split_at(size_t offset);

  Spans spans_;
};

}  // namespace crosslane::sim
