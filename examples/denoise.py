"""Trains a small U-Net to denoise photographs, through a pipeline on two CPU lanes."""

import argparse
from pathlib import Path

import torch
from tqdm import trange

import crosslane as cl
import photos
import picture
from pipeline_unet import backpropagate, pipeline_of
from unet import UNet, psnr

BATCH = 16
LEARNING_RATE = 4e-3
PICTURE = Path(__file__).resolve().parent.parent / "output" / "denoised.png"


def mean_psnr(patches: torch.Tensor, clean: torch.Tensor) -> float:
    return torch.vmap(psnr)(patches, clean).mean().item()


def check_against_plain_pytorch(
    model: UNet, pipe: cl.Pipeline, noisy: torch.Tensor, clean: torch.Tensor, scores: torch.Tensor
) -> str:
    """Raises unless the outputs, scores and gradients of this step are those of the plain model."""
    plain = UNet()
    plain.load_state_dict(model.state_dict())
    denoised = plain(noisy)
    plain_scores = torch.stack([psnr(*pair) for pair in zip(denoised, clean, strict=True)])
    (-plain_scores.mean()).backward()

    torch.testing.assert_close(pipe(noisy), denoised)
    torch.testing.assert_close(scores, plain_scores)
    ours = {name: parameter.grad for name, parameter in model.named_parameters()}
    theirs = {name: parameter.grad for name, parameter in plain.named_parameters()}
    # Relative to each gradient's own size, since those of the inner layers start out tiny.
    errors = {n: float((ours[n] - grad).norm() / grad.norm()) for n, grad in theirs.items()}
    for name, error in errors.items():
        if not error < 1e-3:
            raise AssertionError(f"the gradient of {name} is off by {error:.1e} of its norm")
    return (
        f"First step matches plain PyTorch: outputs, loss and {len(errors)} gradients "
        f"(largest relative error {max(errors.values()):.0e})."
    )


def train(model: UNet, pipe: cl.Pipeline, images: list[torch.Tensor], steps: int) -> None:
    optimizer = cl.capture_optimizer(torch.optim.Adam(model.parameters()), max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    progress = trange(steps, desc="Training", unit="step", mininterval=0.5)
    for step in progress:
        noisy, clean = photos.sample(images, BATCH)
        scores = backpropagate(pipe, noisy, clean)
        if step == 0:
            progress.write(check_against_plain_pytorch(model, pipe, noisy, clean, scores))
        optimizer.step()
        schedule.step()
        progress.set_postfix_str(f"PSNR {scores.mean():.1f} dB", refresh=False)


def show_one_step(pipe: cl.Pipeline, images: list[torch.Tensor], path: Path) -> None:
    noisy, clean = photos.sample(images, BATCH)
    with pipe.record() as timeline:
        backpropagate(pipe, noisy, clean)
    timeline.save(path)
    print(timeline, f"Wrote {path}", sep="\n")


@torch.no_grad()
def evaluate(pipe: cl.Pipeline, images: list[torch.Tensor], path: Path) -> None:
    noisy, clean = photos.sample(images, 48, photos.PREVIEW_PATCH)
    denoised = pipe(noisy)
    before, after = mean_psnr(noisy, clean), mean_psnr(denoised, clean)
    print(f"PSNR on held-out patches: {before:.1f} dB noisy, {after:.1f} dB denoised.")

    # From the flattest patch to the busiest, so that the picture shows easy and hard ones.
    by_detail = clean.diff().abs().mean(dim=(1, 2, 3)).argsort()
    shown = by_detail[torch.linspace(0, len(clean) - 1, 6).long()]
    rows = {
        f"noisy, {mean_psnr(noisy[shown], clean[shown]):.1f} dB": noisy[shown],
        f"denoised, {mean_psnr(denoised[shown], clean[shown]):.1f} dB": denoised[shown],
        "clean": clean[shown],
    }
    picture.save(rows, path)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("--images", type=Path, metavar="DIR", help="a folder of your photographs")
    parser.add_argument("--steps", type=int, default=800, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=PICTURE, metavar="PNG", help="the picture")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        training, held_out = photos.split(photos.load(options.images))
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    model = UNet()
    pipe = pipeline_of(model)
    train(model, pipe, training, options.steps)
    evaluate(pipe, held_out, options.output)
    show_one_step(pipe, training, options.output.with_name("timeline.png"))


if __name__ == "__main__":
    main()
