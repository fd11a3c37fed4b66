"""Calls of the library's ops and classes that go past the Python front, for test_wrong_calls."""
