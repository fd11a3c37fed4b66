"""Sizes that a capture leaves open, and the conditions under which it holds for others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from crosslane._pipeline.trees import tensors_in

Dimension = tuple[int, int]
"""An input tensor's number, and one of its dimensions."""

Shapes = tuple[torch.Size, ...]

_SCALARS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def shapes_of(arguments: Any) -> Shapes:
    """All that differs between the micro-batches of one call."""
    return tuple(tensor.shape for tensor in tensors_in(arguments))


def varying(history: Sequence[Shapes], shapes: Shapes) -> list[list[Dimension]]:
    """The dimensions that have changed, in groups that have always been equal."""
    groups: dict[tuple[int, ...], list[Dimension]] = {}
    for index, shape in enumerate(shapes):
        for dim, size in enumerate(shape):
            sizes = (size, *(earlier[index][dim] for earlier in history))
            # Export takes an open size to be at least 2.
            if len(set(sizes)) > 1 and size >= 2:
                groups.setdefault(sizes, []).append((index, dim))
    return list(groups.values())


class OpenSizes:
    """The nodes of a capture that depend on its open sizes alone. No stage has to compute them."""

    def __init__(
        self, groups: list[list[Dimension]], sizes: Sequence[Any], shapes: Shapes, graph: fx.Graph
    ) -> None:
        self._groups = groups
        self._shapes = shapes
        self._symbols = [size.node._expr for size in sizes]
        self._formulas: dict[fx.Node, tuple[type, Any]] = {}
        self._conditions: list[Any] = []
        self._ranges: list[Any] = []
        if not sizes:
            return
        for node in graph.nodes:
            value = node.meta.get("val")
            if type(value) in _SCALARS and value.node.expr.free_symbols <= set(self._symbols):
                self._formulas[node] = _SCALARS[type(value)], value.node.expr
        known = sizes[0].node.shape_env
        self._conditions = [guard.expr for guard in known.guards]
        self._ranges = [known.var_to_range[symbol] for symbol in self._symbols]

    def __contains__(self, node: object) -> bool:
        return node in self._formulas

    def for_shapes(self, shapes: Shapes) -> dict[fx.Node, Any] | None:
        """The nodes' values, or None if the capture does not hold for inputs of these shapes."""
        import sympy  # type: ignore[import-untyped,unused-ignore]

        sizes = [shapes[index][dim] for (index, dim), *_ in self._groups]
        if list(map(list, shapes)) != with_sizes(self._shapes, self._groups, sizes):
            return None
        for size, bounds in zip(sizes, self._ranges, strict=True):
            if not max(2, bounds.lower) <= size <= bounds.upper:
                return None
        given = dict(zip(self._symbols, map(sympy.Integer, sizes), strict=True))
        if not all(one.xreplace(given) is sympy.true for one in self._conditions):
            return None
        return {node: kind(one.xreplace(given)) for node, (kind, one) in self._formulas.items()}


def with_sizes(
    shapes: Shapes, groups: list[list[Dimension]], sizes: Sequence[Any]
) -> list[list[Any]]:
    """The shapes, with a size in the place of each group's dimensions."""
    result = [list(shape) for shape in shapes]
    for group, size in zip(groups, sizes, strict=True):
        for index, dim in group:
            result[index][dim] = size
    return result
