#include <crosslane/checkpoint.h>
#include <crosslane/packed_variable.h>
#include <crosslane/pipeline.h>
#include <torch/csrc/jit/api/module.h>

#include "tests/cpp/checks.h"

namespace crosslane::test {
namespace {

namespace nn = torch::nn;

const std::vector<Lane> kLanes{"cpu:0", "cpu:1", "cpu:0"};

nn::Linear linear() {
  nn::Linear layer(3, 3);
  layer->to(torch::kDouble);
  return layer;
}

Tensor squared_error(const Tensor& output, const Tensor& target) {
  return at::mse_loss(output, target);
}

Tensors gradients_of(const Tensor& loss, const Tensors& leaves) {
  return torch::autograd::grad({loss}, leaves);
}

/// Compares both ways to run a pipeline with the plain model's output for `input`.
void expect_like_plain(const Pipeline& pipe, const Tensor& input, const Tensor& plain_output) {
  Tensors leaves = pipe.parameters();
  leaves.push_back(input);
  const Tensor target = at::randn_like(plain_output);
  const Tensor loss = squared_error(plain_output, target);
  const Tensors expected = gradients_of(loss, leaves);

  const Tensor output = pipe.forward(input);
  EXPECT_TRUE(all_close({output}, {plain_output}));
  EXPECT_TRUE(all_close(gradients_of(squared_error(output, target), leaves), expected));

  EXPECT_TRUE(
      all_close({pipe.train_step({input}, target, squared_error, {.loss_scale = 4})}, {loss}));
  EXPECT_TRUE(
      all_close(c10::fmap(leaves, [](const Tensor& leaf) { return leaf.grad() / 4; }), expected));
}

class PipelineOf : public testing::TestWithParam<std::tuple<const char*, const char*>> {
 protected:
  const PipelineOptions options{kLanes, 3, std::get<0>(GetParam()), std::get<1>(GetParam())};
  const Tensor input = random_leaf({7, 3});
};

INSTANTIATE_TEST_SUITE_P(Settings, PipelineOf,
                         testing::Combine(testing::Values("1f1b", "gpipe"),
                                          testing::Values("always", "except_last", "never")));

TEST_P(PipelineOf, ModulesWithOneUsedTwice) {
  nn::Linear shared = linear();
  const Pipeline pipe({shared, nn::Tanh(), shared}, options);
  EXPECT_EQ(pipe.parameters().size(), 2);
  expect_like_plain(pipe, input, shared(shared(input).tanh()));
}

TEST_P(PipelineOf, ASequential) {
  nn::Sequential model(linear(), nn::ReLU(nn::ReLUOptions(true)), linear(), nn::Tanh());
  expect_like_plain(Pipeline(model, {1, 2, 1}, options), input, model->forward(input));
}

TEST_P(PipelineOf, TorchScriptAndASkipWithTwoReaders) {
  nn::Linear first = linear();
  const Tensor gain = random_leaf({3});
  torch::jit::Module script("Gate");
  script.register_parameter("gain", gain, /*is_buffer=*/false);
  script.define("def forward(self, x, skip):\n  return x * self.gain + skip\n");
  const auto split = [first](const Tensors& in) mutable {
    const Tensor hidden = first(in[0]);
    return Tensors{hidden.tanh(), hidden};
  };
  const auto multiply = [](const Tensors& in) { return Tensors{in[0] * in[1]}; };
  const Pipeline pipe(
      {Stage(first, split).stashes({"h"}), Stage(script).pops({"h"}), Stage(multiply).pops({"h"})},
      options);
  EXPECT_EQ(pipe.parameters().size(), 3);
  const Tensor hidden = first(input);
  expect_like_plain(pipe, input, (hidden.tanh() * gain + hidden) * hidden);
}

TEST(Pipeline, RefusesBadModelsAndBatches) {
  const Stage stage(linear());
  const PipelineOptions options{.devices = kLanes};
  EXPECT_TRUE(refuses([&] { Pipeline({stage, stage.pops({"h"})}, options); }, "no earlier stage"));
  EXPECT_TRUE(refuses([&] { Pipeline({stage.stashes({"h"}), stage}, options); }, "no stage pops"));
  EXPECT_TRUE(refuses([&] { Pipeline(std::vector(4, stage), options); }, "too few lanes"));
  EXPECT_TRUE(
      refuses([&] { Pipeline(nn::Sequential(linear()), {1, 1}, options); }, "adds up to 2"));
  const Pipeline pipe({stage, stage}, options);
  EXPECT_TRUE(
      refuses([&] { pipe.train_step({random_leaf({4, 3})}, random_leaf({5, 3}), squared_error); },
              "the target has 5 rows"));
}

TEST(Pipeline, ReportsAStagesErrorAndRunsAgain) {
  nn::Linear layer = linear();
  bool fails = true;
  const Stage flaky([&](const Tensors& in) {
    if (std::exchange(fails, false)) {
      throw std::out_of_range("on purpose");
    }
    return in;
  });
  const Pipeline pipe({flaky, layer}, {.devices = kLanes, .chunks = 2});
  const Tensor input = random_leaf({4, 3});
  EXPECT_THROW(pipe.forward(input), std::out_of_range);
  EXPECT_TRUE(refuses([&] { pipe.forward(random_leaf({4, 5})); },
                      "forward pass of stage 1, micro-batch 0"));
  expect_like_plain(pipe, input, layer(input));
}

TEST(Pipeline, WeighsMicroBatches) {
  nn::Linear layer = linear();
  const Tensor input = random_leaf({4, 3});
  const Tensor labels = torch::tensor({-100, -100, 2, -100});
  const auto loss_fn = [](const Tensor& output, const Tensor& target) {
    return at::cross_entropy_loss(output, target);
  };
  const auto labelled = [](const Tensor& target) { return target.ge(0).sum().item<double>(); };
  const Pipeline pipe({nn::Identity(), layer}, {.devices = kLanes, .chunks = 2});
  const Tensor expected = loss_fn(layer(input), labels);
  EXPECT_TRUE(
      all_close({pipe.train_step({input}, labels, loss_fn, {.weight_fn = labelled})}, {expected}));
  EXPECT_TRUE(all_close({layer->weight.grad()}, gradients_of(expected, {layer->weight})));
}

TEST(Checkpoint, RunsTwiceAndChangesBuffersOnce) {
  nn::BatchNorm1d norm(3);
  norm->to(torch::kDouble);
  const Tensor input = random_leaf({5, 3});
  std::string phases;
  const auto function = [&](const Tensors& in) {
    phases += is_checkpointing() ? "c" : "";
    phases += is_recomputing() ? "r" : "";
    return Tensors{norm(in[0]).sin() * in[1]};
  };
  const Tensors leaves{input, norm->weight};
  const Tensor output = checkpoint(function, {input, input}, norm->named_buffers().pairs())[0];
  const Tensors actual = gradients_of(output.sum(), leaves);
  EXPECT_EQ(phases, "cr");
  EXPECT_TRUE(all_close({norm->running_mean}, {input.mean(0) * 0.1}));
  EXPECT_TRUE(all_close(actual, gradients_of(function({input, input})[0].sum(), leaves)));
}

TEST(Checkpoint, ReplaysRandomNumbersWhenNested) {
  const Tensor ones = at::ones({64}, at::kDouble).requires_grad_();
  const auto drop = [](const Tensors& in) { return Tensors{at::dropout(in[0], 0.5, true)}; };
  const auto twice = [&](const Tensors& in) { return drop(checkpoint(drop, in)); };
  const Tensor output = checkpoint(twice, {ones})[0];
  EXPECT_FALSE(output.equal(checkpoint(twice, {ones})[0]));
  EXPECT_TRUE(all_close(gradients_of(output.sum(), {ones}), {output}));
}

TEST(Checkpoint, RefusesAnInputThatHasChanged) {
  const Tensor input = random_leaf({3}) * 1;
  const Tensor output =
      checkpoint([](const Tensors& in) { return Tensors{in[0].sin()}; }, {input})[0];
  input.mul_(2);
  EXPECT_TRUE(refuses([&] { output.sum().backward(); }, "modified in place"));
}

TEST(PackedVariable, UpdatesTheComponentOfTheLane) {
  const Tensors parts{at::zeros({2}), at::ones({2})};
  const PackedVariable variable(parts, std::vector<Lane>{"cpu:0", "cpu:1"});
  variable.on_device("cpu:0").scatter_add(torch::tensor({1, 1}), at::ones({2}));
  {
    const auto lane = on_lane("cpu:1");
    variable.assign_add(at::ones({2}));
  }
  EXPECT_TRUE(all_close(parts, {torch::tensor({0.F, 2.F}), torch::tensor({2.F, 2.F})}));
  variable.all_reduce();
  EXPECT_TRUE(all_close(parts, Tensors(2, torch::tensor({2.F, 4.F}))));
  EXPECT_TRUE(refuses([&] { variable.get_var_on_device("cpu:2"); }, "cpu:2"));
}

}  // namespace
}  // namespace crosslane::test
