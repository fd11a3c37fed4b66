"""./dev fuzz: libFuzzer on the parser of map bodies."""

import os
import shutil
from pathlib import Path

from tools.shell import ROOT, DevError, job_count, run
from tools.workspace import Workspace

_SOURCE = ROOT / "tests" / "fuzz"
# Earlier ones cannot compile the C++20 of libstdc++ and torch.
_CLANG_VERSIONS = range(30, 15, -1)


def run_fuzzer(space: Workspace, minutes: float, inputs: list[Path]) -> None:
    """Grows a corpus that later runs go on from, and stops at the first find."""
    folder = space.build_dir / "fuzz"
    settings = (f"-DCMAKE_CXX_COMPILER={_clang()}", f"-DPython_EXECUTABLE={space.python}")
    run("cmake", "-S", _SOURCE, "-B", folder, "-G", "Ninja", *settings, env=space.env)
    run("cmake", "--build", folder, "-j", str(job_count()), env=space.env)
    fuzzer = folder / "fuzz_parser"
    if inputs:
        run(fuzzer, *(path.resolve() for path in inputs))
        return

    corpus, dictionary = folder / "corpus", folder / "dictionary.txt"
    space.run_python(_SOURCE / "seeds.py", corpus, dictionary)
    run(
        fuzzer,
        corpus,
        f"-dict={dictionary}",
        f"-max_total_time={max(1, round(minutes * 60))}",
        "-max_len=4096",
        "-timeout=10",
        f"-artifact_prefix={folder}/",
        "-print_final_stats=1",
    )


def _clang() -> str:
    names = [*(f"clang++-{version}" for version in _CLANG_VERSIONS), "clang++"]
    found = os.environ.get("FUZZ_CXX") or next(filter(shutil.which, names), None)
    if not found:
        raise DevError(
            "libFuzzer comes with clang. Install clang 16 or later (apt install clang-19 "
            "libclang-rt-19-dev), or name one in FUZZ_CXX."
        )
    return found
