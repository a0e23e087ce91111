"""What is known of a tensor's shape before any input is seen."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from octavo.graph import Array, Node, Value, View
from octavo.graph.op import normalize_axes
from octavo.graph.ops.conv_transpose import ConvTranspose
from octavo.graph.ops.elementwise import Cast, Unary
from octavo.graph.ops.function import ELEMENTWISE, Function
from octavo.graph.ops.indexing import Gather
from octavo.graph.ops.linear import Linear
from octavo.graph.ops.movement import Concat, Slice, Transpose
from octavo.graph.ops.normalization import Normalize
from octavo.graph.ops.pointwise import Affine, ByteMap, OneInput, Retype
from octavo.graph.ops.pooling import Pool
from octavo.graph.ops.views import Reshape, ShapeOf, Unsqueeze

Producers = Mapping[Value, Node]
_KEEPS_SHAPE = OneInput | ByteMap | Retype | Unary | Cast | Function | Normalize
_LOOK_BACK = 64  # nodes, for each question


def same_axis(a: int, b: int, rank: int | None) -> bool:
    return a == b or (bool(rank) and abs(a - b) == rank)


def least_rank(producers: Producers, x: Value) -> int:
    """How many axes `x` is sure to have."""
    for _ in range(_LOOK_BACK):
        node = producers.get(x)
        if x.rank is not None or node is None:
            break
        if isinstance(node.op, Linear):
            return 1
        if not isinstance(node.op, _KEEPS_SHAPE | ELEMENTWISE):
            break
        x = next((value for value in node.reads if not value.is_constant), node.x)
    return x.rank or 0


def known_size(producers: Producers, x: Value, axis: int) -> int | None:
    """The size of an axis of `x`, where it is the same for every input."""
    visits = iter(range(_LOOK_BACK))

    def size(x: Value, axis: int, rank: int | None) -> int | None:
        shape = x.array.shape if x.is_constant else x.declared_shape
        if shape and len(shape) == rank:
            declared = shape[axis]
            return declared if isinstance(declared, int) else None
        node = producers.get(x)
        if node is None or x.rank != rank or next(visits, None) is None:
            return None
        op = node.op
        if isinstance(op, Linear | Affine) and same_axis(axis, op.channel_axis, rank):
            vectors = node.inputs[1:2] if isinstance(op, Linear) else node.inputs[1:]
            found = max(
                (len(v.array) for v in vectors if v and v.is_constant and v.rank), default=0
            )
            if found > 1 or isinstance(op, Linear):
                return found or None
        if isinstance(op, ConvTranspose) and same_axis(axis, 1, rank) and node.reads[1].is_constant:
            return math.prod(node.reads[1].array.shape[1:2]) * op.groups
        if isinstance(op, Concat) and same_axis(axis, op.axis, rank):
            parts = [size(value, axis, rank) for value in node.inputs if value]
            return None if None in parts else sum(filter(None, parts))
        if isinstance(op, _KEEPS_SHAPE | Affine | Concat):
            return size(node.x, axis, rank)
        if isinstance(op, Pool):
            return size(node.x, axis, rank) if same_axis(axis, 1, rank) else None
        if isinstance(op, ELEMENTWISE):  # only a size of 1 can be broadcast to another
            sizes = (
                size(value, axis, rank) for value in node.inputs if value and not value.is_constant
            )
            return next((each for each in sizes if each and each > 1), None)
        return _moved_size(producers, node, axis % rank, size) if rank else None

    return size(x, axis, x.rank)


def _moved_size(
    producers: Producers,
    node: Node,
    axis: int,
    size: Callable[[Value, int, int | None], int | None],
) -> int | None:
    """`known_size` for a node that rearranges its input. `size` answers for earlier values."""
    op, x, rank = node.op, node.x, node.output.rank or 0
    if isinstance(op, Reshape):
        target = producers.get(node.reads[1])
        for part in target.reads if target and isinstance(target.op, Concat) else node.reads[1:2]:
            length = size(part, 0, 1)
            if length is None or axis < length:
                found = int(part.array.flat[axis]) if part.is_constant and length else 0
                return found if found > 0 else None
            axis -= length
    if not x.rank or not all(value.is_constant for value in node.reads[1:]):
        return 1 if isinstance(op, Unsqueeze) and x.rank == 0 else None
    if isinstance(op, ShapeOf):
        return len(range(x.rank)[op.start : op.stop])
    if isinstance(op, Transpose) and op.order and len(op.order) == x.rank:
        return size(x, op.order[axis] % rank, rank)
    if isinstance(op, Unsqueeze):
        added = normalize_axes(node.reads[1].array.ravel(), rank)
        return 1 if axis in added else size(x, axis - sum(a < axis for a in added), x.rank)
    if isinstance(op, Slice) and (whole := size(x, axis, rank)) is not None:
        bounds: list[Any] = [value and value.array for value in node.inputs[1:]]
        return len(range(whole)[op.index(rank, *bounds)[axis]])
    return None


def ends_in_a_size(producers: Producers, sizes: Value) -> bool:
    """Whether the last of these numbers is a tensor's size as it was read, with no arithmetic."""
    node = producers.get(sizes)
    if node is None or isinstance(node.op, ShapeOf):
        return node is not None
    if isinstance(node.op, Concat):
        return ends_in_a_size(producers, node.reads[-1])
    return isinstance(node.op, View | Slice | Gather | Cast) and ends_in_a_size(producers, node.x)


def varying_axis(producers: Producers, x: Value, constant: Array) -> int | None:
    """The one axis of `x` that a constant has a number for each index of, counted from the end.

    0 for a constant of one number. None for any other, and for one that might enlarge `x`.
    """
    if constant.size == 0 or constant.ndim > least_rank(producers, x):
        return None
    if constant.size == 1:
        return 0
    axis = constant.shape.index(max(constant.shape)) - constant.ndim
    fits = constant.shape[axis] == constant.size == known_size(producers, x, axis)
    return axis if fits else None
