"""Compute the gradient on a GPU by replaying a CUDA graph of another objective's step."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fedrun.engine.gradients.custom_loss import CustomLoss
from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import BatchRows, Objective, Problem, StepResult
from fedrun.engine.gradients.watched_loss import LossCalls, watched, with_tensors
from fedrun.support import private_torch, trees


class ReplayedObjective(Objective):
    """A graph works on fixed addresses. So each step copies its clients' tensors to the first rows
    of the graphs' memory, and one graph serves all steps with the same shape."""

    def __init__(self, problem: Problem, kind: type[ModuleObjective]) -> None:
        super().__init__(problem)
        self._direct = kind(problem)  # for the steps that can have no graph
        self.buffers = self._direct.buffers
        first_buffers = problem.workspace.buffers("graph start", problem.buffers)
        self._recorded = kind(replace(problem, buffers=first_buffers), purpose="graph")

    def rebind(self) -> None:
        self._direct.rebind()

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        loss, calls = batch.custom_loss, None
        if loss and loss.keeps_nothing:
            if batch.rows.shape not in loss.calls_by_shape:
                watching = batch._replace(custom_loss=watched(loss, batch.rows.shape))
                return self._direct.gradient(weights, watching, out, fill=True)
            calls = loss.calls_by_shape[batch.rows.shape]
        if (loss and not calls) or (
            batch.examples and not all(map(trees.can_stack, batch.examples))
        ):
            return self._direct.gradient(weights, batch, out, fill=True)
        return self._replay(weights, batch, out, calls), None

    def _replay(
        self, weights: Tensor, batch: BatchRows, out: Tensor, calls: LossCalls | None
    ) -> Tensor:
        first_rows, loss = slice(0, len(weights)), batch.custom_loss
        graph_weights = self._memory("graph weights", first_rows).copy_(weights)
        graph_out = self._memory("graph gradients", first_rows)
        if loss and loss.references:
            loss = self._with_references_in_graph_memory(loss, batch.clients)
        inputs = {
            "examples": self._direct.stacked_examples(batch),
            "keys": batch.rows if batch.keys is None else batch.keys,
            "scale": batch.scale,
            "counts": loss.label_counts if loss else None,
            "outside": calls.outside if calls else None,
        }
        leaves, structure = private_torch.flatten_tree(inputs)

        def step(*tensors: Tensor) -> Tensor:
            fixed = iter(tensors)
            given: Any = structure.unflatten([None if x is None else next(fixed) for x in leaves])
            graph_batch = batch._replace(
                clients=first_rows,
                keys=given["keys"],
                scale=given["scale"],
                examples=(trees.unbind(given["examples"][0]), trees.unbind(given["examples"][1])),
            )
            if loss and calls:
                with_fixed = with_tensors(loss, calls.outside, given["outside"])
                graph_batch = graph_batch._replace(
                    custom_loss=replace(with_fixed, label_counts=given["counts"])
                )
            return self._recorded.gradient(graph_weights, graph_batch, graph_out, fill=True)[0]

        graph_buffers = [buffer[first_rows] for buffer in self._recorded.buffers.values()]
        client_buffers = [buffer[batch.clients] for buffer in self.buffers.values()]
        private_torch.copy_each(graph_buffers, client_buffers)
        tensors = trees.tensors_in(inputs)
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        key = shapes, calls and calls.text, loss and tuple(loss.references)
        losses = self.problem.workspace.graphs(key, step, *tensors)
        private_torch.copy_each(client_buffers, graph_buffers)
        out.copy_(graph_out)
        return losses

    def _with_references_in_graph_memory(self, loss: CustomLoss, clients: slice) -> CustomLoss:
        """Copy the reference models, which run with the buffers that the round began with."""
        first_rows = slice(0, clients.stop - clients.start)
        private_torch.copy_each(
            [buffer[first_rows] for buffer in self._recorded.problem.buffers.values()],
            [buffer[clients] for buffer in self.problem.buffers.values()],
        )
        references = {
            name: self._memory(f"graph reference {name}", first_rows).copy_(weights)
            for name, weights in loss.references.items()
        }
        return replace(loss, references=references)

    def _memory(self, purpose: str, rows: slice) -> Tensor:
        return self.problem.workspace.vectors(purpose, len(self.problem.sizes), self.start)[rows]
