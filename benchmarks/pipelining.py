"""torch.distributed.pipelining as a contender: 1F1B on two processes, with gloo on loopback."""

import multiprocessing
import os
import tempfile
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection

import torch
from torch import distributed
from torch.nn import functional as F

from benchmarks.contender import Contender, Step, prepare
from benchmarks.pipelines import Job, outer_biases

NAME = "pipelining, two processes"


def contenders(job: Job, device: torch.device) -> dict[str, Contender]:
    """This contender, where it can run: gloo sends only CPU tensors."""
    if device.type != "cpu" or not (distributed.is_available() and distributed.is_gloo_available()):
        print(f"  skipped {NAME}: it needs the CPU and gloo")
        return {}
    return {NAME: partial(_Ranks, job)}


class _Ranks:
    """A step that the two processes take when told to. They sleep between steps."""

    def __init__(self, job: Job, _: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        folder = tempfile.TemporaryDirectory()
        self._connections: list[Connection] = []
        processes = []
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = job, rank, f"{folder.name}/store", theirs
            processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            self._connections.append(ours)
        weakref.finalize(self, _dismiss, self._connections, processes, folder)

    def __call__(self) -> Sequence[torch.Tensor]:
        for connection in self._connections:
            connection.send(None)
        (first_grad,), (loss, last_grad) = (one.recv() for one in self._connections)
        return [torch.tensor(result) for result in (loss, first_grad, last_grad)]


def _dismiss(
    connections: Sequence[Connection],
    processes: Sequence[multiprocessing.Process],
    folder: tempfile.TemporaryDirectory,
) -> None:
    for connection in connections:
        connection.close()
    for process in processes:
        process.join()
    folder.cleanup()


def _serve(job: Job, rank: int, store: str, connection: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(minutes=2), world_size=2, rank=rank
    )
    step = prepare(partial(_step_of_rank, job, rank), torch.device("cpu"))
    try:
        while True:
            connection.recv()
            connection.send([result.tolist() for result in step()])
    except EOFError:
        distributed.destroy_process_group()


def _step_of_rank(job: Job, rank: int, device: torch.device) -> Step:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, inputs, target = job.make(device)
    cut = sum(job.balance[: len(job.balance) // 2])
    half = model[cut:] if rank else model[:cut]
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, device), job.chunks, loss_fn=F.mse_loss)
    first, last = outer_biases(model)

    def step() -> Sequence[torch.Tensor]:
        half.zero_grad()
        if rank == 0:
            schedule.step(inputs)
            return [first.grad]
        losses: list[torch.Tensor] = []
        schedule.step(target=target, losses=losses, return_outputs=False)
        return torch.stack(losses).mean(), last.grad

    return step
