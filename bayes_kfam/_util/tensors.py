"""NumPy functions inside PyTensor graphs. Importing this imports PyTensor."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify

from bayes_kfam._util.arrays import Array, Tensor

type Storage = list[list[Array | None]]


class NumPyOp(Op):
    """Runs in Python on purpose, so that numba need not warn of it."""


@numba_funcify.register(NumPyOp)
def _in_object_mode(op: NumPyOp, node: Apply, **_: object) -> Callable[..., Array]:
    with warnings.catch_warnings(action="ignore"):
        return generate_fallback_impl(op, node)


class OfData(NumPyOp):
    """A function of data, which has no gradient and is folded away once the data is constant."""

    def __init__(self, function: Callable[[Array], Array], *widths: int) -> None:
        self.function, self.widths = function, widths

    def make_node(self, *inputs: Tensor) -> Apply:
        return Apply(self, [pt.as_tensor(inputs[0])], [pt.tensor(shape=(None, *self.widths))])

    def perform(self, node: Apply, inputs: Sequence[Array], output_storage: Storage) -> None:
        with np.errstate(all="ignore"):
            output_storage[0][0] = np.array(self.function(inputs[0]), dtype=float)

    def infer_shape(self, node: Apply, shapes: list[tuple[Tensor, ...]]) -> list[tuple]:
        return [(shapes[0][0], *self.widths)]
