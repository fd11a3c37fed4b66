"""The local environment, .venv, at the versions pinned in requirements/."""

import sys

from tools import system
from tools.shell import BUILD, ROOT, announce, holds, locked, run

VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def prepare(*extras: str) -> None:
    """Makes .venv hold requirements/base.txt and the named extras. Instant if it already does."""
    with locked(BUILD / "environment.lock"):
        if not (VENV / "bin" / "pip").exists() or not PYTHON.exists():
            # Said now rather than after gigabytes have been downloaded.
            system.require_compiler()
            system.require_venv_module()
            announce("creating .venv")
            run(sys.executable, "-m", "venv", VENV)
        for group in ("base", *extras):
            _install(group)
        _import_from_tree()


def _install(group: str) -> None:
    requirements = ROOT / "requirements" / f"{group}.txt"
    stamp = VENV / f"installed-{group}.txt"
    if not holds(stamp, requirements.read_text()):
        announce(f"installing requirements/{group}.txt into .venv")
        run(PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-r", requirements)
        stamp.write_text(requirements.read_text())


def _import_from_tree() -> None:
    entry = f"{ROOT / 'plugin' / 'python'}\n"
    for site_packages in VENV.glob("lib/python*/site-packages"):
        if not holds(site_packages / "crosslane.pth", entry):
            (site_packages / "crosslane.pth").write_text(entry)
