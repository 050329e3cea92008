"""Compute gradients where inputs, outputs or targets are trees, or the loss needs a whole batch."""

import torch
from torch import Tensor

from fedrun.contracts.batch import Forward
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task, per_row
from fedrun.data.examples import Matrix
from fedrun.data.streaming.items import Items
from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import BatchRows, StepResult
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import trees
from fedrun.support.trees import Tree


class TreeObjective(ModuleObjective):
    """Runs the model for all clients at once if their inputs stack, and the loss client by client.

    So a loss never meets `vmap`, another client's rows or padding. Here `x` is a list of trees.
    """

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        custom_loss, self._rows = batch.custom_loss, batch.rows.shape[1]
        x, targets = batch.examples or map(Tensor.unbind, self.load(batch))
        keys = batch.dropout_keys
        references = self._references(custom_loss, batch.clients, x, keys) if custom_loss else {}
        views = self._get_views(weights, self.buffers, batch.clients, out)

        with torch.enable_grad():
            forwards = self._forward(views.tensors, trees.copy(x), keys, bool(custom_loss))
            trained, logged = client_losses(
                self.problem.task, batch, x, targets, forwards, references
            )
        return logged, self._backward(trained, batch.scale, views, fill)

    def stacked_examples(self, batch: BatchRows) -> tuple[Tree, Tree]:
        if batch.examples is None:
            return self.load(batch)
        return trees.stack(batch.examples[0]), trees.stack(batch.examples[1])

    def _forward(  # type: ignore[override]
        self, tensors: Named, x: list[Tree], keys: Tensor, with_features: bool = True
    ) -> list[Forward]:
        network = self.network

        def run_client(named: Named | None, x: Tree, key: Tensor) -> Forward:
            def run() -> Tree:
                return network(x, key) if named is None else network.functional(named, x, key)

            if not with_features:
                return Forward(run(), key)  # `vmap` can only return tensors, so this is not None.
            with network.head_inputs() as head_inputs:
                outputs = run()
            return Forward(outputs, features_by_row(head_inputs[-1], self._rows, self.problem.x))

        if len(x) == 1:
            return [run_client(None, x[0], keys[0])]
        if trees.can_stack(x):
            return trees.unbind(torch.vmap(run_client)(tensors, trees.stack(x), keys))
        by_client = (
            {name: rows[client] for name, rows in tensors.items()} for client in range(len(x))
        )
        return list(map(run_client, by_client, x, keys))


def client_losses(
    task: Task,
    batch: BatchRows,
    x: Tree,
    targets: Tree,
    forwards: list[Forward],
    references: dict[str, list[Forward]],
) -> tuple[Tensor, Tensor]:
    """Return the losses to train on and those to log, each [clients, rows]."""
    custom_loss, rows = batch.custom_loss, batch.rows.shape[1]
    trained, logged = [], []
    for client, forward in enumerate(forwards):
        if custom_loss or overrides(task, Task, "training_loss"):
            with torch.no_grad():
                outputs = trees.map_tensors(Tensor.clone, forward.outputs)
                logged.append(per_row(task.loss(outputs, trees.copy(targets[client])), rows))
        if custom_loss:
            others = {name: of_clients[client] for name, of_clients in references.items()}
            losses = custom_loss.client_losses(x[client], targets[client], client, forward, others)
        else:
            losses = task.training_loss(forward.outputs, trees.copy(targets[client]))
        trained.append(per_row(losses, rows).to(batch.scale))
    stacked = torch.stack(trained)
    return stacked, (torch.stack(logged) if logged else stacked).detach().to(batch.scale)


def features_by_row(head_input: Tensor, rows: int, x: Matrix) -> Tensor:
    """Return the last layer's input by row. It may have equally many entries for each row."""
    is_ragged = isinstance(x, Items) and not x.reader.has_fixed_shapes
    if len(head_input) != rows and (is_ragged or len(head_input) % rows):
        raise UsageError(
            "The algorithm needs the last layer's input for each row, and that layer "
            f"gets {trees.describe(head_input)} for {rows} rows. Choose another algorithm."
        )
    return head_input.reshape(rows, -1)
