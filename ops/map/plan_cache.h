// Only plans are cached, never results. The observer checks a plan's trail as the body runs.
#pragma once

#include "map/plan.h"

namespace crosslane::mapping {

std::shared_ptr<const Plan> cached_plan(const Body& body, at::TensorList xs);
void cache_plan(const Body& body, at::TensorList xs, std::shared_ptr<const Plan> plan);

}  // namespace crosslane::mapping
