"""The contract of a task: its targets, the model's outputs, the loss, metrics and predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from fedrun.contracts.part import Named, Part
from fedrun.support import trees
from fedrun.support.trees import Tree

if TYPE_CHECKING:
    from fedrun.data.prepare.preparation import Preparation

VOID = 255  # In a mask, it marks a pixel that is neither trained on nor scored.
Predictions = dict[str, Any]  # by column, a list or a tensor with an entry for each row


class Task(Part, ABC):
    """The base class of all tasks.

    By default, `outputs` (the model's logits or predictions) and `targets` both have the shape
    [rows, outputs], and a class is a one-hot row.
    """

    kind: str = "auto"
    """Say how the labels must be read, by the name of a built-in task. With "auto", the data
    decides. With "any", outputs and targets may have any structure, and arrive untouched."""

    couples_rows: bool = False
    """Set this if a row's loss depends on the other rows of its batch, as in Cox regression.

    fedrun usually detects this on a few rows, but can miss it if only rare batches show it."""

    class_axis: ClassVar[int] = -1
    """The axis of the outputs that has a logit for each class."""

    main_metric: ClassVar[str] = "loss"
    """The metric that chooses the best round and stops a run early. It is not inherited."""

    standard_loss: ClassVar[str] = ""
    """Name the loss, if the compiled path may compute it in place of `loss` and `gradient`.

    It is "cross_entropy" for softmax, "binary_cross_entropy" for the mean over sigmoid outputs, or
    "squared_error" for half the sum of squares. A class with a new loss does not inherit it."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Use autograd if a class overrides the loss, since an inherited `gradient` is wrong."""
        super().__init_subclass__(**options)
        hooks = {"loss", "training_loss", "gradient"}
        nearest = next(members for members in map(vars, cls.__mro__) if hooks & members.keys())
        if "gradient" not in nearest:
            cls.gradient = Task.gradient  # type: ignore[method-assign]
        if "standard_loss" not in nearest and "standard_loss" not in vars(cls):
            cls.standard_loss = ""
        if "main_metric" not in vars(cls):  # A subclass may not log the inherited one.
            cls.main_metric = Task.main_metric

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move any tensors that the task holds, such as class weights."""

    def targets(self, labels: Tree, outputs: int, dtype: torch.dtype) -> Tree:
        """Turn some rows' labels into the targets that the other hooks receive.

        `outputs` is the number of classes or of values to predict. Floats have `dtype` already.
        """
        if self.kind == "any" or labels.ndim != 1:
            return labels
        if labels.is_floating_point():
            return labels[:, None]
        return one_hot(labels, outputs, dtype)

    def output_shape(self, targets: Tree, outputs: int) -> list[int] | None:
        """Return the shape of the logits or predictions for these targets, or None for any."""
        if self.kind == "any":
            return None
        if not targets.is_floating_point():  # Each entry is a class number.
            return [*targets.shape, outputs]
        return list(targets.shape) if targets.ndim > 2 else [len(targets), outputs]

    @abstractmethod
    def loss(self, outputs: Tree, targets: Tree) -> Tensor:
        """Return the loss of each row, [rows]. Under kind "any", the batch's mean will do."""

    def training_loss(self, outputs: Tree, targets: Tree) -> Tensor:
        """Return the loss that training minimises, [rows]. By default it is the logged `loss`."""
        return self.loss(outputs, targets)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return ∂training_loss/∂outputs, shaped like `outputs`. A closed form is faster."""
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            [gradient] = torch.autograd.grad(self.training_loss(outputs, targets).sum(), outputs)
        return gradient.contiguous()

    def sizes(self, targets: Tree) -> Tensor:
        """Return how many examples (say, tokens) each row holds, [rows]. `loss` sums over them."""
        first = trees.tensors_in(targets)[0]
        return first.new_ones(len(first))

    def label_counts(self, targets: Tensor, outputs: int) -> Tensor:
        """Return how often each class or tag occurs in one client's targets, [outputs]."""
        if targets.is_floating_point():
            return targets.sum(0)
        return targets[targets >= 0].long().bincount(minlength=outputs)

    def row_metrics(self, outputs: Tree, targets: Tree) -> Named:
        """Return each row's metrics, {name: [rows]}. They are averaged overall and per client."""
        return {}

    def counts(self, outputs: Tree, targets: Tree) -> Named:
        """Return statistics of one batch. `metrics` receives their sums over all batches."""
        return {}

    def samples(self, outputs: Tree, targets: Tree) -> Named:
        """Return values per row. `metrics` receives them for all rows at once, as AUROC needs."""
        return {}

    def metrics(self, counts: Named) -> dict[str, float]:
        """Return a split's metrics, given its `counts` and `samples`. NaN means undefined."""
        return {}

    def predict(self, model: Callable[..., Tree], inputs: Tree, data: "Preparation") -> Predictions:
        """Return what `fedrun predict` writes for a batch. By default it is `model(inputs)`."""
        return predict_outputs(model, inputs, data)

    def exported_outputs(self, outputs: Tree) -> Named:
        """Return by name the outputs of an ONNX export. By default they are the model's own."""
        return named_outputs(outputs)


def predict_outputs(model: Callable[..., Tree], inputs: Tree, _data: "Preparation") -> Predictions:
    return named_outputs(model(inputs))


def named_outputs(outputs: Tree) -> Named:
    if isinstance(outputs, Tensor):
        return {"prediction": outputs}
    has_members = isinstance(outputs, Mapping | list | tuple)
    return dict(_named_tensors("output", outputs if has_members else vars(outputs)))


def _named_tensors(name: str, tree: Tree) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor) and tree.ndim:  # A single number, such as a penalty, has no row.
        yield name, tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree, 1):
            yield from _named_tensors(f"{name}_{key}", value)


def one_hot(classes: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return (classes[:, None] == torch.arange(count, device=classes.device)).to(dtype)


def logits_of(outputs: Tree) -> Tree:
    """Return the member `logits` of a model's outputs, or torchvision's `out`, or else all."""
    if isinstance(outputs, Mapping):
        return outputs.get("logits", outputs.get("out", outputs))
    return getattr(outputs, "logits", outputs)


def with_two_logits(logit: Tensor, axis: int) -> Tensor:
    """Give a binary classifier's first class the logit 0. Softmax then equals the sigmoid."""
    return torch.cat([torch.zeros_like(logit), logit], axis)


def class_logits(logits: Tensor) -> Tensor:
    """Return logits of [rows, classes, ...], of which a binary classifier may have given one."""
    return with_two_logits(logits, 1) if logits.shape[1] == 1 else logits


def per_row(values: Any, rows: int) -> Tensor:
    """Return a value for each row, given some for each row, or else the mean of all for each."""
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=torch.float64)
    if values.shape == (rows,):
        return values
    values = values if values.is_floating_point() else values.double()
    if values.shape[:1] == (rows,):
        return values.flatten(1).mean(1)
    return values.mean().expand(rows)
