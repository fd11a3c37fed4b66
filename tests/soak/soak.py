"""Trains a pipeline for many steps with changing shapes and settings, and with injected faults.

It fails on a hang, on memory or threads that grow, on a fault that does not reach the caller as it
was raised, and on gradients after a fault that are not the plain model's.
"""

import argparse
import os
import sys

# Read when a process starts. Without them, each thread has a heap and caches of freed blocks, which
# move the figures by megabytes, and may start threads of its own at any time.
ENVIRONMENT = {
    "GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.malloc.tcache_count=0",
    "MKL_DISABLE_FAST_MM": "1",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="after the warm-up")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if any(os.environ.get(name) != value for name, value in ENVIRONMENT.items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **ENVIRONMENT})

    # Not at the top, where torch would be loaded only to start again.
    import soak_steps

    soak_steps.run(options.steps, options.seed)


if __name__ == "__main__":
    main()
