"""./dev sanitize: the C++ tests, with the library and the tests built under sanitizers."""

from functools import partial

from tools.shell import ROOT, run, run_all
from tools.workspace import Workspace

SANITIZERS = {"address": "address,undefined", "thread": "thread"}

_SETTINGS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=1:strict_init_order=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": f"suppressions={ROOT / 'tests' / 'cpp' / 'races_in_libtorch.txt'}",
}


def run_sanitizers(space: Workspace, names: list[str]) -> None:
    run_all({SANITIZERS[name]: partial(_run, space, name) for name in names})


def _run(usual: Workspace, name: str) -> None:
    options = (f"-DCROSSLANE_SANITIZE={SANITIZERS[name]}", "-DCROSSLANE_CUDA=OFF")
    space = Workspace.inside(usual.build_dir / f"sanitize-{name}", usual.python, options)
    space.build("crosslane_tests")
    env = space.env | _SETTINGS
    if name == "thread":
        # TSan cannot see how OpenMP orders its threads. Lanes are threads of our own, and remain.
        env["OMP_NUM_THREADS"] = "1"
    run(space.build_dir / "tests" / "crosslane_tests", "--gtest_brief=1", env=env)
