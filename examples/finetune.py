"""Fine-tune a pretrained language model on a text file, as a pipeline with a captured step.

    .venv/bin/python examples/finetune.py book.txt

It needs transformers, and downloads the model the first time.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import crosslane as cl

Backpropagate = Callable[[Tensor], Tensor]
"""Adds a batch's gradients to the parameters, and returns its loss."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--devices", nargs="+", help="a lane for each stage")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8, help="passages in a step")
    parser.add_argument("--chunks", type=int, default=4, help="micro-batches in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--no-dropout", action="store_true", help="make runs comparable")
    parser.add_argument("--plain", action="store_true", help="train with stock PyTorch alone")
    parser.add_argument("--save", type=Path, help="a folder for the trained model")
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def with_pipeline(model: nn.Module, options: argparse.Namespace) -> Backpropagate:
    pipe = cl.Pipeline(model, devices=options.devices, chunks=options.chunks)
    return lambda ids: pipe.train_step(
        input_ids=ids, labels=ids, use_cache=False, loss_fn=lambda output: output.loss
    )


def without_pipeline(model: nn.Module) -> Backpropagate:
    def backpropagate(ids: Tensor) -> Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    return backpropagate


def main() -> None:
    options = parse_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8", errors="replace")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.length:
        raise SystemExit(f"{options.text} has {len(tokens)} tokens, fewer than --length")
    passages = tokens.unfold(0, options.length, 1)

    model = AutoModelForCausalLM.from_pretrained(options.model).train(not options.no_dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    if options.plain:
        backpropagate = without_pipeline(model)
    else:
        backpropagate = with_pipeline(model, options)
        cl.capture_optimizer(optimizer)

    order = torch.Generator().manual_seed(0)
    for step in range(1, options.steps + 1):
        loss = backpropagate(
            passages[torch.randint(len(passages), (options.batch,), generator=order)]
        )
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

    if options.save is not None:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
