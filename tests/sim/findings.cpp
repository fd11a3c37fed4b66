#include "findings.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

namespace crosslane::sim {
namespace {

// Both in the order of their enums.
constexpr std::array kRaceNames{"read_after_write", "write_after_write", "write_after_read",
                                "block_reuse", "use_after_free"};
constexpr std::array kCounterNames{"events",           "waits",         "host_syncs",
                                   "blocking_uploads", "device_copies", "record_streams"};

struct Findings {
  std::mutex mutex;
  std::vector<Race> races;
  std::array<std::atomic<int64_t>, kCounterNames.size()> counts{};
};

// Never destroyed: tensors may be freed after static destructors have run.
Findings& findings() {
  static auto* instance = new Findings;
  return *instance;
}

bool same_op_and_stream(const Use& a, const Use& b) {
  return a.op == b.op && a.stamp.stream == b.stamp.stream;
}

}  // namespace

std::string_view to_string(RaceKind kind) {
  return kRaceNames.at(static_cast<size_t>(kind));
}

void report(const Race& race) {
  const std::lock_guard lock(findings().mutex);
  const bool is_known = std::ranges::any_of(findings().races, [&](const Race& known) {
    return known.kind == race.kind && same_op_and_stream(known.earlier, race.earlier) &&
           same_op_and_stream(known.later, race.later);
  });
  if (!is_known) {
    findings().races.push_back(race);
  }
}

std::vector<Race> races() {
  const std::lock_guard lock(findings().mutex);
  return findings().races;
}

void clear_races() {
  const std::lock_guard lock(findings().mutex);
  findings().races.clear();
}

void count(Counter counter) {
  ++findings().counts.at(static_cast<size_t>(counter));
}

std::map<std::string, int64_t> counters() {
  std::map<std::string, int64_t> by_name;
  for (size_t i = 0; i < kCounterNames.size(); ++i) {
    by_name[kCounterNames[i]] = findings().counts[i];
  }
  return by_name;
}

void clear_counters() {
  for (auto& value : findings().counts) {
    value = 0;
  }
}

}  // namespace crosslane::sim
