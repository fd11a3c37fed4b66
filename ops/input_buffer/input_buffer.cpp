#include <crosslane/input_buffer.h>

#include <mutex>
#include <shared_mutex>

#include "input_buffer/slot.h"

namespace crosslane {

struct InputBuffer::State {
  struct LockedSlot {
    std::mutex mutex;
    Slot slot;
  };

  explicit State(size_t size) : slots(size) {}

  void check_in_use() const {
    TORCH_CHECK(!handed_over, "crosslane.InputBuffer: variables() has handed the slots over; ",
                "make a new buffer");
  }

  /// Slots have their own locks, so that threads sum into different ones side by side.
  template <typename Action>
  auto with_slot(int64_t pos, Action action) {
    const std::shared_lock in_use(lifetime);
    check_in_use();
    TORCH_CHECK_INDEX(pos >= 0 && std::cmp_less(pos, slots.size()), "crosslane.InputBuffer: slot ",
                      pos, " is out of range; the buffer has ", slots.size(), " slots");
    const std::scoped_lock lock(slots[pos].mutex);
    return action(slots[pos].slot);
  }

  std::vector<LockedSlot> slots;
  std::shared_mutex lifetime;
  bool handed_over = false;
};

InputBuffer::InputBuffer(int64_t size) {
  TORCH_CHECK_VALUE(size >= 0, "crosslane.InputBuffer: size is ", size, "; it cannot be negative");
  constexpr int64_t kMostSlots = 1 << 24;
  TORCH_CHECK_VALUE(size <= kMostSlots, "crosslane.InputBuffer: size is ", size,
                    "; it can be at most ", kMostSlots);
  state_ = std::make_unique<State>(size);
}

InputBuffer::InputBuffer(std::vector<at::Tensor> tensors)
    : InputBuffer(static_cast<int64_t>(tensors.size())) {
  for (int64_t pos = 0; pos < size(); ++pos) {
    add(pos, std::move(tensors[pos]));
  }
}

InputBuffer::InputBuffer(InputBuffer&&) noexcept = default;
InputBuffer& InputBuffer::operator=(InputBuffer&&) noexcept = default;
InputBuffer::~InputBuffer() = default;

InputBuffer::State& InputBuffer::state() const {
  TORCH_CHECK(state_, "crosslane.InputBuffer: this buffer has been moved from; use the new one");
  return *state_;
}

void InputBuffer::add(int64_t pos, at::Tensor tensor, const std::optional<Lane>& producer,
                      const std::optional<Lane>& consumer) {
  state().with_slot(pos, [&](Slot& slot) {
    if (tensor.defined()) {
      slot.add(std::move(tensor), producer, consumer);
    }
  });
}

at::Tensor InputBuffer::operator[](int64_t pos) const {
  return state().with_slot(pos, [](Slot& slot) { return slot.read(); });
}

std::vector<at::Tensor> InputBuffer::variables() {
  State& buffer = state();
  const std::scoped_lock alone(buffer.lifetime);
  buffer.check_in_use();
  std::vector<at::Tensor> sums;
  sums.reserve(buffer.slots.size());
  for (auto& locked : buffer.slots) {
    sums.push_back(locked.slot.take());
  }
  buffer.handed_over = true;
  return sums;
}

int64_t InputBuffer::size() const {
  return static_cast<int64_t>(state().slots.size());
}

}  // namespace crosslane
