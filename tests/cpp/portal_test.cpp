// Portals, and the edges and lanes that they travel by.

#include <crosslane/dependency.h>
#include <crosslane/lane.h>
#include <crosslane/portal.h>
#include <crosslane/transfer.h>

#include <string>
#include <thread>

#include "tests/cpp/checks.h"

namespace crosslane::test {
namespace {

TEST(Portal, MatchesASkipConnectionToSecondOrder) {
  const Tensor input = random_leaf({3, 4});
  const Tensor weight = random_leaf({4, 4});
  const Tensor skip = input.mm(weight).tanh();

  Portal portal(skip);
  const auto [main, phony] = fork(join(skip, portal.blue()).mm(weight));
  const Tensor output = main * portal.orange(portal.copy("cpu:0", "cpu:1", phony));

  EXPECT_TRUE(same_function(output, skip.mm(weight) * skip, {input, weight}));
}

TEST(Portal, GivesAnEmptyPhonyAndTheTensorWithoutACopy) {
  const Tensor skip = random_leaf({3});
  Portal portal(skip);
  const Tensor phony = portal.blue();
  EXPECT_EQ(phony.numel(), 0);
  EXPECT_EQ(portal.orange(phony).const_data_ptr(), skip.const_data_ptr());
}

TEST(Portal, SumsTheGradientsOfSeveralReaders) {
  const Tensor skip = random_leaf({3});
  Portal portal(skip);
  const Tensor phony = portal.blue();
  (2 * portal.orange(phony) + 3 * portal.orange(phony)).sum().backward();
  EXPECT_TRUE(all_close(skip.grad(), at::full_like(skip, 5)));
}

TEST(Portal, GivesNoGradientToASkipThatNobodyReads) {
  const Tensor skip = random_leaf({3});
  const Tensor main = random_leaf({3});
  join(main, Portal(skip).blue()).sum().backward();
  EXPECT_FALSE(skip.grad().defined());
  EXPECT_TRUE(all_close(main.grad(), at::ones_like(main)));
}

TEST(Portal, LetsGoOfTheTensorWithItsLastLife) {
  Tensor skip = at::ones({3});
  const c10::weak_intrusive_ptr<c10::StorageImpl> memory = skip.storage().getWeakStorageImpl();
  Portal portal(std::move(skip), 2);

  const Tensor phony = portal.blue();
  EXPECT_EQ(portal.tensor_life(), 1);
  EXPECT_FALSE(memory.expired());
  EXPECT_TRUE(all_close(portal.orange(phony), at::ones({3})));

  EXPECT_TRUE(memory.expired());
  EXPECT_TRUE(refuses([&] { portal.orange(phony); }, "has been removed"));
  EXPECT_TRUE(refuses([&] { portal.check_tensor_life(); }, "has been removed"));
}

TEST(Portal, TakesANewTensorAndLife) {
  Portal portal(at::ones({3}), 0);
  portal.put_tensor(at::zeros({2}), 1);
  EXPECT_TRUE(refuses([&] { portal.put_tensor(at::ones({3}), -1); }, "tensor_life"));
  EXPECT_TRUE(all_close(portal.use_tensor(), at::zeros({2})));
  EXPECT_FALSE(portal.tensor().defined());
}

TEST(Portal, RefusesATensorThatWasWrittenToAfterBlue) {
  const Tensor skip = random_leaf({3}) * 2;
  Portal portal(skip);
  const Tensor phony = portal.blue();
  skip.mul_(10);
  EXPECT_TRUE(refuses([&] { portal.orange(phony); }, "modified in place"));
}

TEST(Portal, CarriesAnUndefinedTensor) {
  Portal portal{Tensor()};
  const Tensor phony = portal.copy("cpu:0", "cpu:1", portal.blue());
  EXPECT_EQ(phony.numel(), 0);
  EXPECT_FALSE(portal.orange(phony).defined());
}

TEST(Portal, HandsAStoredGradientOutOnce) {
  Portal portal(at::ones({3}));
  portal.put_grad(at::ones({3}));
  portal.put_grad(at::ones({3}));
  EXPECT_TRUE(all_close(portal.use_grad(), at::full({3}, 2.0F)));
  EXPECT_FALSE(portal.grad().defined());
  EXPECT_TRUE(refuses([&] { portal.use_grad(); }, "crosslane.Portal"));
}

TEST(ForkAndJoin, OrderTheBackwardPass) {
  const auto backward_order = [](bool tied) {
    std::string order;
    // The engine runs the newer node first, unless an edge says otherwise.
    const Tensor older = random_leaf({3}) * 2;
    const Tensor newer = random_leaf({3}) * 2;
    older.register_hook([&](const Tensor& /*grad*/) { order += "older "; });
    newer.register_hook([&](const Tensor& /*grad*/) { order += "newer "; });
    const auto [forked, phony] = fork(newer);
    const Tensor follower = (tied ? join(older, phony) : older) * 3;
    follower.register_hook([&](const Tensor& /*grad*/) { order += "follower "; });
    // The oldest node of all runs last of those that are ready.
    follower.grad_fn()->set_sequence_nr(0);
    (forked + follower).sum().backward();
    return order;
  };
  EXPECT_EQ(backward_order(false), "newer follower older ");
  EXPECT_EQ(backward_order(true), "follower newer older ");
}

TEST(ForkAndJoin, CarryNoDataAndNoGradient) {
  const Tensor first = random_leaf({3});
  const Tensor second = random_leaf({2});
  const auto [forked, phony] = fork(first);
  const Tensor joined = join(second, phony);
  EXPECT_EQ(phony.numel(), 0);
  EXPECT_TRUE(all_close({forked, joined}, {first, second}));
  joined.sum().backward();
  EXPECT_FALSE(first.grad().defined());
  EXPECT_TRUE(all_close(second.grad(), at::ones_like(second)));
}

TEST(Lane, IsMadeFromANameADeviceOrAStream) {
  const Lane lane("cpu:1");
  EXPECT_EQ(lane.name(), "cpu:1");
  EXPECT_EQ(lane.device(), c10::Device(c10::kCPU));
  EXPECT_EQ(Lane(c10::Device("cpu:1")).name(), "cpu:1");
  EXPECT_EQ(Lane(Lane(c10::kCPU).stream()).name(), "cpu:0");
  EXPECT_FALSE(lane == Lane("cpu:0"));
  EXPECT_TRUE(refuses([] { return Lane("nowhere:0"); }, "no lane 'nowhere:0'"));
}

TEST(Lane, GuardsNestAndBelongToTheirThread) {
  {
    const LaneGuard outer = on_lane("cpu:0");
    {
      const LaneGuard inner("cpu:1");
      EXPECT_TRUE(current_lane() == Lane("cpu:1"));
      std::thread([] { EXPECT_FALSE(current_lane().has_value()); }).join();
    }
    EXPECT_TRUE(current_lane() == Lane("cpu:0"));
  }
  EXPECT_FALSE(current_lane().has_value());
}

TEST(Lane, CopyMakesATensorAndWaitAView) {
  const Tensor input = random_leaf({3});
  const Tensor copied = copy(input, "cpu:0", "cpu:1");
  const Tensor waited = wait(input, "cpu:0", "cpu:1");
  EXPECT_FALSE(copied.is_alias_of(input));
  EXPECT_TRUE(waited.is_alias_of(input));
  EXPECT_TRUE(same_function(copied * waited, input * input, {input}));
}

}  // namespace
}  // namespace crosslane::test
