"""Step on a tile of the gradient while it is in the registers, so that it is never stored."""

from typing import Any

from fedrun.engine.compiled.formats import Memory, Sgd
from fedrun.engine.compiled.kernels.tiles import add_to, inlined, load, multiply_add, rows_of, store


def stepper(rows: int, lanes: int) -> Any:
    """Return the kernel that takes the step of `torch.optim.SGD` for tiles of this shape."""

    @inlined
    def step(gradient: Any, memory: Memory, sgd: Sgd, place: int, stride: int) -> None:
        weights = rows_of(memory.weights + place, stride, rows)
        velocity = rows_of(memory.velocity + place, stride, rows)
        if sgd.only_gradient:
            store(gradient, velocity, 0)
            return
        if sgd.has_offset:
            offset = load(rows_of(memory.offset + place, stride, rows), 0, lanes)
            gradient = multiply_add(1, offset, gradient)
        if sgd.decay:
            gradient = multiply_add(sgd.decay, load(weights, 0, lanes), gradient)
        if sgd.is_nesterov:
            store(multiply_add(sgd.momentum, load(velocity, 0, lanes), gradient), velocity, 0)
            gradient = multiply_add(sgd.momentum, load(velocity, 0, lanes), gradient)
        elif sgd.momentum:
            gradient = multiply_add(sgd.momentum, load(velocity, 0, lanes), gradient)
            store(gradient, velocity, 0)
        stepped = multiply_add(-sgd.lr, gradient, load(weights, 0, lanes))
        store(stepped, weights, 0)
        if sgd.has_total:
            add_to(stepped, rows_of(memory.total + place, stride, rows), 0)

    return step
