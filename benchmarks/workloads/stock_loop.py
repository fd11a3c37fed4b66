"""loss.backward() on a parallelized GPT-2, against train_step on the same."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import crosslane as cl
from benchmarks import memory, report
from benchmarks.contender import Step, streams_of
from benchmarks.harness import Bench
from benchmarks.workloads.pipe_auto_gpt2 import make

CHUNKS = 16
STOCK, TRAIN_STEP = "the stock loop", "train_step"


def step_of(way: str, device: torch.device) -> Step:
    model, inputs = make()
    cl.parallelize(model.train(), streams_of(device, 2), chunks=CHUNKS)
    inputs = {name: value.to(device) for name, value in inputs.items()}

    def step() -> Sequence[Tensor]:
        model.zero_grad()
        if way == TRAIN_STEP:
            loss = cl.pipeline_of(model).train_step(**inputs)
        else:
            (loss := model(**inputs).loss).backward()
        first, *_, last = model.parameters()
        return loss.detach(), first.grad, last.grad

    step()  # The first call runs all forward passes first.
    return step


def run(bench: Bench) -> None:
    contenders = {way: partial(step_of, way) for way in (STOCK, TRAIN_STEP)}
    seconds = bench.time(contenders)
    peak = memory.peak_allocated if bench.device.type == "cpu" else memory.peak_bytes
    peaks = {way: float(peak(one, bench.device)) for way, one in contenders.items()}
    report.print_figures("peak allocated", peaks, report.size)
    # On CPU lanes, the graph that stays for a second backward also fragments malloc's heap.
    bench.peak_memory(contenders)
    bench.target("time", seconds[STOCK], seconds[TRAIN_STEP], at_most=1.1)
    model, inputs = make()
    logits = 4 * inputs["input_ids"].numel() * model.config.vocab_size
    bench.target("memory beyond the logits", peaks[STOCK] - logits, peaks[TRAIN_STEP], at_most=1.1)
