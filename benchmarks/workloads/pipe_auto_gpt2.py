"""transformers GPT-2, 6 x 256 wide, on 16 x 128 tokens, 16 chunks, 2 lanes, no recompute."""

import importlib.util

import torch
from torch import Tensor, nn

from benchmarks import automatic
from benchmarks.harness import Bench


def make() -> tuple[nn.Module, dict[str, Tensor]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=6, n_head=4, n_embd=256, n_positions=128, vocab_size=4096, bos_token_id=0,
        eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False,
    )  # fmt: skip
    ids = torch.randint(config.vocab_size, (16, 128))
    return GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def run(bench: Bench) -> None:
    if importlib.util.find_spec("transformers") is None:
        print("  skipped: transformers is not installed")
        return
    cuts = ("transformer.h.3", "transformer.h.3.ln_2", "transformer.h.4")
    automatic.compare(bench, automatic.Job(make, lambda output: output.loss, 16, cuts))
