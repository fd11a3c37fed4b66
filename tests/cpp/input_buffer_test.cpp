#include <crosslane/input_buffer.h>

#include <latch>
#include <thread>
#include <type_traits>

#include "tests/cpp/checks.h"

namespace crosslane::test {
namespace {

Tensor filled(float value) {
  return at::full({4}, value);
}

static_assert(!std::is_copy_constructible_v<InputBuffer> &&
              !std::is_copy_assignable_v<InputBuffer>);
static_assert(std::is_nothrow_move_constructible_v<InputBuffer> &&
              std::is_nothrow_move_assignable_v<InputBuffer>);

TEST(InputBuffer, SumsEachSlotAndIgnoresUndefinedTensors) {
  InputBuffer buffer(Tensors{filled(1), Tensor(), Tensor()});
  buffer.add(0, filled(2), "cpu:0", "cpu:1");
  buffer.add(1, filled(5));
  buffer.add(1, Tensor());
  EXPECT_EQ(buffer.size(), 3);
  EXPECT_TRUE(all_close({buffer[0], buffer[1]}, {filled(3), filled(5)}));
  EXPECT_FALSE(buffer[2].defined());
}

TEST(InputBuffer, MovesWithItsSums) {
  InputBuffer first(Tensors{filled(1)});
  InputBuffer second(std::move(first));
  second.add(0, filled(2));
  // NOLINTNEXTLINE(bugprone-use-after-move, clang-analyzer-cplusplus.Move)
  EXPECT_TRUE(refuses([&] { first.add(0, filled(1)); }, "moved from"));
  first = std::move(second);
  EXPECT_TRUE(all_close(first.variables(), filled(3)));
}

TEST(InputBuffer, ReusesATensorThatWasMovedIn) {
  const at::NoGradGuard no_grad;
  const Tensor kept = filled(2);
  for (const bool arrives_first : {true, false}) {
    Tensor given = filled(1);
    const void* memory = given.const_data_ptr();
    InputBuffer buffer(Tensors{arrives_first ? Tensor() : kept});
    buffer.add(0, std::move(given));
    buffer.add(0, arrives_first ? kept : Tensor());
    EXPECT_EQ(buffer[0].const_data_ptr(), memory);
    EXPECT_TRUE(all_close({buffer[0], kept}, {filled(3), filled(2)}));
  }
}

TEST(InputBuffer, NeverChangesATensorThatOthersCanSee) {
  const at::NoGradGuard no_grad;
  const Tensor base = filled(1);
  InputBuffer buffer(1);
  buffer.add(0, base.view({4}));
  buffer.add(0, base.detach());
  const Tensor read_early = buffer[0];
  buffer.add(0, base);
  EXPECT_TRUE(all_close({base, read_early, buffer[0]}, {filled(1), filled(2), filled(3)}));
}

TEST(InputBuffer, LosesNothingThatThreadsAddAtOnce) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 200;
  InputBuffer buffer(2);
  std::latch start(kThreads);
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      const at::AutoGradMode in_place_or_not(thread % 2 == 0);
      start.arrive_and_wait();
      for (int round = 0; round < kRounds; ++round) {
        buffer.add(0, filled(1));
        buffer.add(1, filled(2));
      }
    });
  }
  for (std::thread& thread : threads) {
    thread.join();
  }
  EXPECT_TRUE(
      all_close(buffer.variables(), {filled(kThreads * kRounds), filled(2 * kThreads * kRounds)}));
}

TEST(InputBuffer, IsDifferentiable) {
  const Tensor first = random_leaf({3});
  const Tensor second = random_leaf({3});
  InputBuffer buffer(1);
  buffer.add(0, first.exp());
  buffer.add(0, first * second);
  EXPECT_TRUE(same_function(input_buffer_add(buffer[0], second, "cpu:0", "cpu:1"),
                            first.exp() + first * second + second, {first, second}));
}

TEST(InputBuffer, MixesSparseAndDense) {
  const Tensor identity = at::eye(3);
  InputBuffer buffer(Tensors{identity.to_sparse()});
  buffer.add(0, identity);
  buffer.add(0, identity.to_sparse());
  EXPECT_TRUE(all_close(buffer[0], 3 * at::eye(3)));
}

TEST(InputBuffer, IsLeftAsItWasByARefusedCall) {
  InputBuffer buffer(Tensors{filled(1)});
  EXPECT_TRUE(refuses([&] { buffer.add(1, filled(1)); }, "out of range"));
  EXPECT_TRUE(refuses([&] { buffer.add(0, at::ones({1})); }, "shape"));
  EXPECT_TRUE(refuses([&] { buffer.add(0, filled(1).to(at::kDouble)); }, "dtype"));
  EXPECT_TRUE(all_close(buffer.variables(), filled(1)));
  EXPECT_TRUE(refuses([&] { buffer.add(0, filled(1)); }, "variables()"));
}

TEST(Accumulate, MatchesAChainOfAdditions) {
  const Tensor first = random_leaf({5, 7});
  const Tensor second = random_leaf({7, 5});
  EXPECT_TRUE(same_function(accumulate({first, second.t(), first}), first + second.t() + first,
                            {first, second}));
}

TEST(Accumulate, AddsHalfTypesInFloat32) {
  const Tensor one = filled(1).to(at::kBFloat16);
  EXPECT_TRUE(all_close(accumulate({256 * one, one, one, one, one}), 260 * one));
}

TEST(Accumulate, NamesTheTensorThatDoesNotFit) {
  EXPECT_TRUE(refuses([] { accumulate({}); }, "empty"));
  EXPECT_TRUE(refuses([] { accumulate({filled(1), at::ones({2})}); }, "tensors[1]"));
}

TEST(FanOut, GivesViewsWhoseGradientsAdd) {
  const Tensor input = random_leaf({3});
  const Tensors uses = fan_out(input, 3);
  ASSERT_EQ(uses.size(), 3);
  EXPECT_TRUE(uses[1].is_alias_of(input));
  EXPECT_TRUE(same_function(uses[0].exp() * uses[2], input.exp() * input, {input}));
}

TEST(FanOut, AddsHalfGradientsInFloat32) {
  const Tensor one = filled(1).to(at::kBFloat16);
  const Tensor input = one.clone().requires_grad_();
  const Tensors grads =
      torch::autograd::grad(fan_out(input, 5), {input}, {256 * one, one, one, one, one});
  EXPECT_TRUE(all_close(grads, 260 * one));
}

}  // namespace
}  // namespace crosslane::test
