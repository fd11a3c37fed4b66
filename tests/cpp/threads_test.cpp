// Work on several threads at once, checked for its values here and for races by ./dev sanitize.

#include <crosslane/crosslane.h>

#include <atomic>
#include <thread>

#include "tests/cpp/checks.h"

namespace crosslane::test {
namespace {

constexpr int kCallers = 3;
constexpr int kRounds = 20;

template <typename Work>
void on_several_threads(const Work& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) {
    threads.emplace_back([&work, caller] {
      for (int round = 0; round < kRounds; ++round) {
        work(caller, round);
      }
    });
  }
}

/// Four stages on three lanes, with a skip that two read and a weight that two share.
class Threads : public testing::Test {
 protected:
  Pipeline pipeline(const char* schedule, const std::function<void()>& on_entry) const {
    const auto stage = [&](const TensorFunction& function) {
      return Stage([=](const Tensors& in) {
        on_entry();
        return function(in);
      });
    };
    const auto split = [this](const Tensors& in) {
      const Tensor hidden = in[0].mm(weight);
      return Tensors{hidden.tanh(), hidden};
    };
    return Pipeline(
        {stage(split).stashes({"h"}), stage([](const Tensors& in) { return Tensors{in[0].sin()}; }),
         stage([](const Tensors& in) { return Tensors{in[0] * in[1]}; }).pops({"h"}),
         stage([this](const Tensors& in) {
           return Tensors{(in[0] + in[1]).mm(weight)};
         }).pops({"h"})},
        {{"cpu:0", "cpu:1", "cpu:2", "cpu:0"}, 4, schedule});
  }

  Tensor plain(const Tensor& input) const {
    const Tensor hidden = input.mm(weight);
    return (hidden.tanh().sin() * hidden + hidden).mm(weight);
  }

  Tensors output_and_gradients(const Tensor& output, const Tensor& input) const {
    Tensors all = torch::autograd::grad({output.square().sum()}, {input, weight});
    all.push_back(output);
    return all;
  }

  const Tensor weight = random_leaf({3, 3});
};

TEST_F(Threads, ShareOnePipeline) {
  const Pipeline pipe = pipeline("gpipe", [] {});
  on_several_threads([&](int /*caller*/, int round) {
    const Tensor input = random_leaf({1 + round, 3});
    EXPECT_TRUE(all_close(output_and_gradients(pipe.forward(input), input),
                          output_and_gradients(plain(input), input)));
  });
}

TEST_F(Threads, TrainAfterAFailureAtEachPointOfAStep) {
  std::atomic<int> calls_left = 0;
  const Pipeline pipe = pipeline("1f1b", [&] {
    if (--calls_left == 0) {
      throw std::out_of_range("on purpose");
    }
  });
  const auto loss_fn = [](const Tensor& output, const Tensor& /*target*/) { return output.mean(); };
  const Tensor input = random_leaf({8, 3});
  const Tensors expected = torch::autograd::grad({plain(input).mean()}, {weight});
  for (int failing_call = 1; failing_call <= 20; ++failing_call) {
    calls_left = failing_call;
    EXPECT_THROW(pipe.train_step({input}, {}, loss_fn), std::out_of_range);
    pipe.train_step({input}, {}, loss_fn);
    EXPECT_TRUE(all_close({std::exchange(weight.mutable_grad(), {})}, expected));
  }
}

TEST_F(Threads, RefusePipelinesThatCallEachOther) {
  std::optional<Pipeline> outer;
  const Pipeline inner({Stage([&](const Tensors& in) { return outer->forward(in); })});
  outer.emplace(std::vector{Stage([&](const Tensors& in) { return inner.forward(in); })});
  EXPECT_TRUE(refuses([&] { outer->forward(weight); }, "inside one of its own stages"));
}

TEST_F(Threads, ReplayTheirOwnRandomNumbers) {
  on_several_threads([](int /*caller*/, int /*round*/) {
    const Stage drop([](const Tensors& in) { return Tensors{at::dropout(in[0], 0.5, true)}; });
    const Pipeline pipe({drop, drop}, {{"cpu:0", "cpu:1"}, 3, "gpipe", "always"});
    const Tensor ones = at::ones({6, 16}, at::kDouble).requires_grad_();
    const Tensor output = pipe.forward(ones);
    EXPECT_TRUE(all_close(torch::autograd::grad({output.sum()}, {ones}), {output}));
  });
}

TEST_F(Threads, MapOneBodyAndItsText) {
  const MapBody body = [](at::TensorList slices, at::TensorList args) {
    return Tensors{args[0].mv(slices[0]).tanh()};
  };
  const std::string text = trace_body(body, {random_leaf({3})}, {weight});
  on_several_threads([&](int caller, int round) {
    const Tensor xs = random_leaf({2 + round, 3});
    const Tensors expected = output_and_gradients(xs.mm(weight.t()).tanh(), xs);
    const auto chunk = caller == 0 ? std::nullopt : std::optional<int64_t>(caller);
    EXPECT_TRUE(all_close(output_and_gradients(map(body, {xs}, {weight}, chunk)[0], xs), expected));
    EXPECT_TRUE(all_close(output_and_gradients(map(text, {xs}, {weight}, chunk)[0], xs), expected));
  });
}

TEST_F(Threads, UpdateTheirOwnComponentsOfAPackedVariable) {
  const PackedVariable counts({at::zeros({}), at::zeros({}), at::zeros({})},
                              std::vector<Lane>{"cpu:0", "cpu:1", "cpu:2"});
  on_several_threads([&](int caller, int /*round*/) {
    const auto lane = on_lane(counts.devices()[caller]);
    counts.assign_add(at::ones({}) * caller);
  });
  for (int caller = 0; caller < kCallers; ++caller) {
    EXPECT_EQ(counts.components()[caller].item<int>(), caller * kRounds);
  }
}

}  // namespace
}  // namespace crosslane::test
