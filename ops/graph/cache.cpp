#include <list>
#include <mutex>
#include <unordered_map>

#include "graph/text.h"

namespace crosslane::graph {
namespace {

/// An op from another library may be unregistered, which would leave a cached handle dangling.
bool uses_lasting_ops(const Program& program) {
  return std::ranges::all_of(program.nodes, [](const Node& node) {
    return node.op ? node.op->schema().name().starts_with("aten::") ||
                         node.op->schema().name().starts_with("crosslane::")
                   : uses_lasting_ops(*node.body);
  });
}

class Cache {
 public:
  static Cache& get() {
    static auto* cache = new Cache;  // Never destroyed, as its programs refer to the dispatcher.
    return *cache;
  }

  std::shared_ptr<const Program> find(std::string_view text) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(text);
    if (found == index_.end()) {
      return nullptr;
    }
    by_recency_.splice(by_recency_.begin(), by_recency_, found->second);
    return found->second->program;
  }

  void insert(std::string_view text, std::shared_ptr<const Program> program) {
    const std::scoped_lock lock(mutex_);
    if (index_.contains(text)) {
      return;
    }
    by_recency_.push_front({std::string(text), std::move(program)});
    index_.emplace(by_recency_.front().text, by_recency_.begin());
    bytes_ += text.size();
    while (index_.size() > kCacheLimit.bodies || bytes_ > kCacheLimit.bytes) {
      bytes_ -= by_recency_.back().text.size();
      index_.erase(by_recency_.back().text);
      by_recency_.pop_back();
    }
  }

  CacheUse use() {
    const std::scoped_lock lock(mutex_);
    return {index_.size(), bytes_};
  }

 private:
  struct Entry {
    std::string text;
    std::shared_ptr<const Program> program;
  };

  std::mutex mutex_;
  std::list<Entry> by_recency_;
  std::unordered_map<std::string_view, std::list<Entry>::iterator> index_;
  size_t bytes_ = 0;
};

}  // namespace

std::shared_ptr<const Program> parse_cached(std::string_view text) {
  auto program = Cache::get().find(text);
  if (!program) {
    program = parse(text);
    if (uses_lasting_ops(*program)) {
      Cache::get().insert(text, program);
    }
  }
  return program;
}

CacheUse cache_use() {
  return Cache::get().use();
}

}  // namespace crosslane::graph
