// What a test can ask about afterwards: the races found, and how often each costly thing happened.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "clocks.h"

namespace crosslane::sim {

struct Use {
  std::string_view op;  // A literal, or a name that the dispatcher owns.
  Stamp stamp;
};

enum class RaceKind { ReadAfterWrite, WriteAfterWrite, WriteAfterRead, BlockReuse, UseAfterFree };

std::string_view to_string(RaceKind kind);

struct Race {
  RaceKind kind;
  Use earlier;
  Use later;
};

// Drops a race of the same kind, ops and streams as one that is still on the list.
void report(const Race& race);
std::vector<Race> races();
void clear_races();

enum class Counter { Events, Waits, HostSyncs, BlockingUploads, DeviceCopies, RecordStreams };

void count(Counter counter);
std::map<std::string, int64_t> counters();
void clear_counters();

}  // namespace crosslane::sim
