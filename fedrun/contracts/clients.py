"""The contract of the `clients` argument, through which an algorithm trains and evaluates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from fedrun.contracts.batch import Batch, Loss
from fedrun.contracts.layout import Layout
from fedrun.contracts.part import Named

OfWeights = Callable[[Tensor], Tensor]  # maps weights to a tensor of the same shape


class GradientAt(Protocol):
    def __call__(self, weights: Tensor, *, second_batch: bool = False) -> Tensor:
        """Return the gradient on the step's batch, or on a second batch of the same size."""


class Clients(Protocol):
    """Some of this round's clients, trained together. Each starts at θ with a new optimiser."""

    ids: Sequence[int]
    round: int
    lr: float  # the clients' learning rate in this round
    epochs: int
    momentum: float
    cohort: int  # the intended number of clients per round
    may_stop_early: bool  # whether some clients (stragglers) may stop before their last epoch
    layout: Layout  # splits flat weights into the model's named parameters, and makes masks
    start: Tensor  # θ, [parameters]; read only
    state: Named  # each client's lasting tensors, [clients, ...]; changes to them are saved
    server_state: Named  # the algorithm's `Server.state`; read only

    @property
    def weights(self) -> Tensor:
        """Return a copy of each client's current weights, [clients, parameters]."""

    @property
    def sizes(self) -> Tensor:
        """Return each client's number of training examples, [clients, 1]."""

    @property
    def shares(self) -> Tensor:
        """Return each client's share of all training rows, [clients, 1]. Fails in private runs."""

    @property
    def loss_scale(self) -> Tensor:
        """Return the ratio of a step's loss to the mean loss of its batch, [clients, 1].

        The ratio is 1, except under `client.reduction=sum`, where it is the mean batch size.
        """

    @property
    def label_counts(self) -> Tensor:
        """Return the sum of each client's targets (its examples per class), [clients, outputs]."""

    @property
    def steps(self) -> Tensor:
        """Return the number of steps that each client has taken in this round, [clients, 1]."""

    @property
    def is_stepping(self) -> Tensor:
        """Return, within a function given to `train`, who takes the current step, [clients, 1]."""

    def train(
        self,
        epochs: int | None = None,
        correction: OfWeights | None = None,
        average: bool = False,
        *,
        loss: Loss | None = None,
        references: Mapping[str, Tensor] | None = None,
        gradient: Callable[[Tensor, GradientAt], Tensor] | None = None,
        only: Tensor | None = None,
        pull: tuple[Tensor | float, Tensor] | None = None,
        offset: Tensor | None = None,
        momentum: bool = True,
    ) -> Tensor:
        """Continue training, and return each client's last weights, [clients, parameters].

        epochs: How long to train. The default is `client.epochs`.
        correction: `correction(weights)` is added to every gradient, after clipping and before
            momentum.
        average: If true, return the mean of the weights after each step of this call instead.
        loss: `loss(batch)` returns each row's loss, [rows], and replaces the task's loss.
        references: Other weights by name, [parameters] or [clients, parameters]. The model also
            runs at these weights, and `loss` finds the results in `batch.references`.
        gradient: `gradient(weights, gradient_at)` returns the gradient to step with.
            `gradient_at(weights)` computes the ordinary gradient on the step's batch. Only its
            first call in a step updates the model's buffers.
        only: A mask of the weights to train, [parameters] or [clients, parameters]. The others
            stay exactly as they are. This call and the next one start with a new optimiser.
        pull: `(strength, anchor)` adds strength·(weights − anchor) to every gradient.
        offset: A fixed vector that is added to every gradient, as `pull` and `correction` are.
        momentum: If false, SGD takes this call's steps without `client.momentum`.
        """

    def restart(self, weights: Tensor) -> None:
        """Begin the round again from `weights`. Batch order, buffers and optimiser are reset."""

    def noise(self) -> Tensor:
        """Return new standard normal noise, [clients, parameters], seeded by round and client."""

    # The methods below train nothing. They take weights of the shape [parameters] or
    # [clients, parameters], and by default each client's current ones.

    def mean_loss(self, weights: Tensor | None = None) -> Tensor:
        """Return the task's mean loss on all of each client's rows, [clients, 1]."""

    def evaluate(self, function: Callable[[Batch], Any], weights: Tensor | None = None) -> Any:
        """Return the sum of `function(batch)` over batches that hold each row once, [clients, ...].

        The function returns a tensor, or a tuple or dict of them, that is summed over its rows.
        """

    def batch_gradient(self, weights: Tensor | None = None) -> Tensor:
        """Return the gradient on each client's first batch of the round, [clients, parameters]."""

    def sum_example_gradients(
        self, function: Callable[[Tensor], Any], weights: Tensor | None = None
    ) -> Any:
        """Do as `evaluate` does, but give the function each row's gradient, [rows, parameters]."""

    # The three methods below give the Gauss-Newton matrix of each client's mean training loss: the
    # mean over its rows of JᵀΛJ. J is the Jacobian of a row's outputs, and Λ is the Hessian of its
    # loss in those outputs. They take one backward pass for each output.

    def gauss_newton(self, weights: Tensor | None = None) -> Tensor:
        """Return the whole matrix in float64, [clients, parameters, parameters]."""

    def gauss_newton_diagonals(self, weights: Tensor | None = None) -> dict[str, Tensor]:
        """Return the matrix's diagonal for each dense or convolutional layer, by weight name.

        Each is [clients, the layer's outputs, its inputs], with one more column for a bias.
        Convolutions with groups, or with padding given as a word, are left out. If a dense layer
        is applied several times to a row, the products between those uses are left out too.
        """

    def kronecker_factors(self, weights: Tensor | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        """Return (A, B) for the same layers, such that B ⊗ A approximates the layer's block.

        A is the mean of aaᵀ over the layer's inputs a, to which a 1 is appended for a bias. B is
        the Gauss-Newton matrix of the layer's outputs. A is averaged over a row's positions, and B
        is summed over them. Both have a client axis.
        """
