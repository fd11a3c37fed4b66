"""Train one model across several devices, or groups of CPU cores, from one process."""

from crosslane._dependency import fork, join
from crosslane._input_buffer import InputBuffer, accumulate, fan_out
from crosslane._lane import Lane, copy, on_lane, wait
from crosslane._loader import cmake_prefix_path, library_path
from crosslane._map import explain_map, map, trace_body
from crosslane._portal import Portal

__all__ = [
    "InputBuffer",
    "Lane",
    "Portal",
    "accumulate",
    "cmake_prefix_path",
    "copy",
    "explain_map",
    "fan_out",
    "fork",
    "join",
    "library_path",
    "map",
    "on_lane",
    "trace_body",
    "wait",
]
