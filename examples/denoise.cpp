// Trains the U-Net of unet.py through crosslane::Pipeline, with no Python in the process.
//
//   ./dev build denoise && build/bin/denoise [STEPS]

#include <crosslane/pipeline.h>
#include <torch/torch.h>

#include <cmath>
#include <iomanip>
#include <iostream>
#include <numbers>
#include <string>
#include <vector>

namespace {

namespace nn = torch::nn;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

constexpr int64_t kBatch = 16;
constexpr int64_t kSide = 32;
constexpr double kNoise = 0.1;
constexpr double kLearningRate = 3e-3;

nn::Sequential convolutions(int64_t inputs, int64_t outputs) {
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1)), nn::SiLU(),
                        nn::Conv2d(nn::Conv2dOptions(outputs, outputs, 3).padding(1)), nn::SiLU());
}

/// Doubles the resolution, and takes the fine detail from an encoder's skip.
struct Decoder : nn::Module {
  Decoder(int64_t inputs, int64_t outputs)
      : upsample(register_module(
            "upsample",
            nn::ConvTranspose2d(nn::ConvTranspose2dOptions(inputs, outputs, 2).stride(2)))),
        merge(register_module("merge", convolutions(2 * outputs, outputs))) {}

  Tensor forward(const Tensor& features, const Tensor& skip) {
    return merge->forward(torch::cat({upsample(features), skip}, 1));
  }

  nn::ConvTranspose2d upsample;
  nn::Sequential merge;
};

/// The first stage. It returns its output, and then the skips that it stashes.
struct FirstHalf : nn::Module {
  Tensors forward(const Tensor& noisy) {
    const Tensor fine = outer->forward(noisy - 0.5);
    const Tensor coarse = inner->forward(torch::avg_pool2d(fine, 2));
    return {decoder->forward(middle->forward(torch::avg_pool2d(coarse, 2)), coarse), fine, noisy};
  }

  nn::Sequential outer = register_module("outer", convolutions(3, 16));
  nn::Sequential inner = register_module("inner", convolutions(16, 32));
  nn::Sequential middle = register_module("middle", convolutions(32, 48));
  std::shared_ptr<Decoder> decoder = register_module("decoder", std::make_shared<Decoder>(48, 32));
};

/// The second stage. It takes the first one's output, and then the skips that it pops.
struct SecondHalf : nn::Module {
  Tensor forward(const Tensor& features, const Tensor& fine, const Tensor& noisy) {
    return noisy + head(decoder->forward(features, fine));
  }

  std::shared_ptr<Decoder> decoder = register_module("decoder", std::make_shared<Decoder>(32, 16));
  nn::Conv2d head = register_module("head", nn::Conv2d(16, 3, 1));
};

struct UNet {
  Tensor plain_forward(const Tensor& noisy) const {
    const Tensors between = first->forward(noisy);
    return second->forward(between[0], between[1], between[2]);
  }

  crosslane::Pipeline pipeline() const {
    const crosslane::Stage first_stage(
        first, [half = first](const Tensors& in) { return half->forward(in[0]); });
    const crosslane::Stage second_stage(second, [half = second](const Tensors& in) {
      return Tensors{half->forward(in[0], in[1], in[2])};
    });
    return crosslane::Pipeline(
        {first_stage.stashes({"fine", "noisy"}), second_stage.pops({"fine", "noisy"})},
        {.devices = {"cpu:0", "cpu:1"}, .chunks = 4, .checkpoint = "never"});
  }

  std::shared_ptr<FirstHalf> first = std::make_shared<FirstHalf>();
  std::shared_ptr<SecondHalf> second = std::make_shared<SecondHalf>();
};

struct Batch {
  Tensor noisy;
  Tensor clean;
};

/// Coloured discs on a smooth background.
Batch draw(int64_t count) {
  Tensor clean = torch::upsample_bilinear2d(torch::rand({count, 3, 2, 2}), {kSide, kSide}, true);
  const Tensor axis = torch::linspace(0, 1, kSide);
  const auto each = [&](int64_t channels) { return torch::rand({count, channels, 1, 1}); };
  for (int disc = 0; disc < 4; ++disc) {
    const Tensor distance = torch::hypot(axis - each(1), axis.unsqueeze(1) - each(1));
    clean = torch::where(distance < 0.4 * each(1), each(3), clean);
  }
  return {clean + kNoise * torch::randn_like(clean), clean};
}

/// Minus the images' mean peak signal-to-noise ratio, in decibels.
Tensor loss_fn(const Tensor& denoised, const Tensor& clean) {
  return 10 * torch::log10((denoised - clean).square().flatten(1).mean(1) + 1e-8).mean();
}

/// Throws unless this step's loss and gradients are those of the plain model.
void check_against_plain_model(const UNet& model, const Tensors& parameters, const Batch& batch,
                               const Tensor& loss) {
  const Tensor plain_loss = loss_fn(model.plain_forward(batch.noisy), batch.clean);
  TORCH_CHECK(torch::allclose(loss, plain_loss), "the loss differs from the plain model's");
  const Tensors plain = torch::autograd::grad({plain_loss}, parameters);
  for (size_t index = 0; index < plain.size(); ++index) {
    const Tensor error = (parameters[index].grad() - plain[index]).norm() / plain[index].norm();
    TORCH_CHECK(error.item<double>() < 1e-3, "gradient ", index, " is off by ",
                error.item<double>(), " of its norm");
  }
  std::cout << "First step matches the plain model: loss and " << plain.size() << " gradients.\n";
}

void train(const UNet& model, const crosslane::Pipeline& pipe, int steps) {
  const Tensors parameters = pipe.parameters();
  torch::optim::Adam optimizer(parameters);
  for (int step = 0; step < steps; ++step) {
    const Batch batch = draw(kBatch);
    optimizer.zero_grad();
    const Tensor loss = pipe.train_step({batch.noisy}, batch.clean, loss_fn);
    if (step == 0) {
      check_against_plain_model(model, parameters, batch, loss);
    }
    nn::utils::clip_grad_norm_(parameters, 1.0);
    const double decay = (1 + std::cos(std::numbers::pi * step / steps)) / 2;
    optimizer.param_groups()[0].options().set_lr(kLearningRate * decay);
    optimizer.step();
    if ((step + 1) % 50 == 0) {
      std::cout << "Step " << step + 1 << ": PSNR " << -loss.item<double>() << " dB\n";
    }
  }
}

void evaluate(const crosslane::Pipeline& pipe) {
  const torch::NoGradGuard no_grad;
  const auto [noisy, clean] = draw(64);
  std::cout << "PSNR on new images: " << -loss_fn(noisy, clean).item<double>() << " dB noisy, "
            << -loss_fn(pipe.forward(noisy), clean).item<double>() << " dB denoised.\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const int steps = argc > 1 ? std::stoi(argv[1]) : 600;
  if (argc > 2 || steps < 1) {
    std::cerr << "usage: denoise [STEPS], with at least one step\n";
    return 2;
  }
  std::cout << std::unitbuf << std::fixed << std::setprecision(1);
  torch::manual_seed(0);
  const UNet model;
  const crosslane::Pipeline pipe = model.pipeline();
  train(model, pipe, steps);
  evaluate(pipe);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "denoise: " << error.what() << '\n';
  return 1;
}
