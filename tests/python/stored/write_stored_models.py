"""Writes the stored models. They prove that later releases open them: add files, replace none."""

import io
import sys
from pathlib import Path
from zipfile import ZipFile

import torch
from torch import nn

import crosslane as cl

sys.path.insert(0, str(Path(__file__).parents[1]))
import torchscript


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(16.0).cos().view(4, 4))

    def body(self, x):
        with torch.no_grad():
            scale = x.abs().max()
        rows = cl.map(lambda row: torch.tanh(row @ x), self.weight)
        return rows * torch.tensor([1.0, 2.0, 3.0, 4.0]) / (scale + 1.5)

    def forward(self, xs):
        portal = cl.Portal(xs @ self.weight)
        main, phony = cl.fork(cl.map(self.body, cl.join(xs, portal.blue()), chunk_size=2))
        first, second = cl.fan_out(main, 2)
        buffer = cl.InputBuffer(1)
        buffer.add(0, first)
        buffer.add(0, portal.orange(portal.copy("cpu:0", "cpu:1", phony)))
        return cl.accumulate([buffer[0], second.sin()])


if __name__ == "__main__":
    folder, example = Path(sys.argv[1]), (torch.ones(5, 4),)
    traced = io.BytesIO()
    torchscript.save(torchscript.trace(Model(), example, check_trace=False), traced)
    # Source locations would only record where the files were written.
    with ZipFile(traced) as whole, ZipFile(folder / "format1.pt", "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(name, whole.read(name))
    program = torch.export.export(Model(), example, dynamic_shapes=[{0: torch.export.Dim("n")}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "format1.pt2")
