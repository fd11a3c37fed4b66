"""Saying where an exception arose, without changing its type."""


def add_note(error: BaseException, note: str) -> None:
    """Do what BaseException.add_note does, which Python 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined,unused-ignore]
