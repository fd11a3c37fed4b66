"""One module for each workload, found by its name.

A module has a one-line docstring, which is printed, and a function `run(bench)`.
"""
