"""scikit-build-core, made to build for the user's torch and to say so in the wheel.

The library works only with the torch that it was built against. So torch is a build requirement
only where none is installed, and a wheel depends on exactly the version that it was built for.
"""

import subprocess
import sys
from collections.abc import Mapping
from typing import Any

try:
    from scikit_build_core import build
except ModuleNotFoundError as error:
    raise SystemExit(
        "crosslane: without build isolation, the build tools must be installed first:\n"
        "  pip install torch scikit-build-core cmake ninja"
    ) from error

_SUPPORTED = "torch>=2.11"

build_editable = build.build_editable
build_sdist = build.build_sdist
build_wheel = build.build_wheel
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _missing_torch()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _missing_torch()


class Dependencies:
    """The provider of `project.dependencies`."""

    def build_state(self, state: str) -> None:
        self._version = None if state == "sdist" else _installed_torch()

    def dynamic_metadata(
        self, settings: Mapping[str, Any], project: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        return {"dependencies": [f"torch=={self._version}" if self._version else _SUPPORTED]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}


def _missing_torch() -> list[str]:
    return [] if _installed_torch() else [_SUPPORTED]


def _installed_torch() -> str | None:
    """The version, less any suffix such as +cpu, of the torch that Torch.cmake will find."""
    script = "from importlib.metadata import version; print(version('torch'))"
    # pip's build isolation hides the user's packages through PYTHONPATH, which -E ignores.
    for flag in ("-B", "-E"):
        answer = subprocess.run(
            [sys.executable, flag, "-c", script], capture_output=True, text=True, check=False
        )
        if answer.returncode == 0:
            return answer.stdout.strip().partition("+")[0]
    return None
