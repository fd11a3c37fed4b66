#include "map/plan_cache.h"

#include <c10/util/hash.h>

#include <mutex>
#include <unordered_map>

namespace crosslane::mapping {
namespace {

constexpr size_t kMaxCachedPlans = 1024;

struct PlanCache {
  static PlanCache& get() {
    static PlanCache cache;
    return cache;
  }

  std::mutex mutex;
  std::unordered_map<size_t, std::shared_ptr<const Plan>> plans;
};

size_t cache_key(const Body& body, at::TensorList xs) {
  size_t key = body.identity();
  for (const at::Tensor& x : xs) {
    for (const c10::SymInt& size : x.sym_sizes().slice(1)) {
      key = c10::hash_combine(key, size.maybe_as_int().value_or(-1));
    }
  }
  return key;
}

}  // namespace

std::shared_ptr<const Plan> cached_plan(const Body& body, at::TensorList xs) {
  const size_t key = cache_key(body, xs);
  PlanCache& cache = PlanCache::get();
  const std::scoped_lock lock(cache.mutex);
  const auto found = cache.plans.find(key);
  return found == cache.plans.end() ? nullptr : found->second;
}

void cache_plan(const Body& body, at::TensorList xs, std::shared_ptr<const Plan> plan) {
  // A symbol would keep its tracer alive, and means nothing outside it.
  if (plan &&
      (plan->measures.slice_bytes.is_heap_allocated() || plan->shared_bytes.is_heap_allocated())) {
    return;
  }
  const size_t key = cache_key(body, xs);
  PlanCache& cache = PlanCache::get();
  const std::scoped_lock lock(cache.mutex);
  if (cache.plans.size() >= kMaxCachedPlans) {
    cache.plans.clear();
  }
  cache.plans[key] = std::move(plan);
}

}  // namespace crosslane::mapping
