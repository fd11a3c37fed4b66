"""TorchScript's entry points, which newer torch versions no longer export from torch.jit."""

import io
import warnings

from torch.jit import _script, _serialization, _trace


def _quietly(function):
    def call(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(deprecated|not supported in Python).*")
            return function(*args, **kwargs)

    return call


script = _quietly(_script.script)
trace = _quietly(_trace.trace)
save = _quietly(_serialization.save)
load = _quietly(_serialization.load)


def round_trip(module):
    archive = io.BytesIO()
    save(module, archive)
    archive.seek(0)
    return load(archive)
