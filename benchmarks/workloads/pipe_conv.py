"""8 x (Conv 16 3x3, GroupNorm, SiLU) on 64 x 16 x 64 x 64, 16 chunks, 2 lanes, no recompute."""

from functools import partial

from torch import nn

from benchmarks import pipelining
from benchmarks.harness import Bench
from benchmarks.pipelines import Job, plain, with_crosslane, with_torchgpipe


def block() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())


def model() -> nn.Sequential:
    return nn.Sequential(*(block() for _ in range(8)))


def run(bench: Bench) -> None:
    job = Job(model, (64, 16, 64, 64), balance=(4, 4), chunks=16)
    seconds = bench.time(
        {
            "cl.Pipeline": partial(with_crosslane, job),
            **pipelining.contenders(job, bench.device),
            # OpenMP's threads spin for a while after these, so the next needs only one core.
            "micro-batches, two threads": partial(plain, job, threads=2, chunks=job.chunks),
            "whole batch, two threads": partial(plain, job, threads=2),
            "whole batch, one thread": partial(plain, job),
            "micro-batches, one thread": partial(plain, job, chunks=job.chunks),
            "torchgpipe": partial(with_torchgpipe, job),
        }
    )
    theirs, ours = seconds["micro-batches, one thread"], seconds["cl.Pipeline"]
    bench.target("speed against the same micro-batches on one thread", theirs, ours, at_least=1.5)
