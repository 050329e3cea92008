"""Compute gradients with the compiled network. The loss and the optimiser stay PyTorch's."""

from dataclasses import replace

import torch
from torch import Tensor

from fedrun.contracts.batch import Forward
from fedrun.engine.compiled.runner import CompiledNetwork
from fedrun.engine.gradients.objective import BatchRows, Objective, Problem, StepResult
from fedrun.engine.gradients.trees import TreeObjective, client_losses
from fedrun.support import trees


class CompiledObjective(Objective):
    """Serves any loss, optimiser and hook. `whole_steps.py` is faster, where it applies.

    If the model has a `closed_form`, that gives the task's gradient sooner than two passes here.
    """

    def __init__(
        self, problem: Problem, compiled: CompiledNetwork, closed_form: Objective | None
    ) -> None:
        super().__init__(problem)
        self._closed_form = closed_form
        self.compiled, self.buffers = compiled, trees.copy(problem.buffers)

    def gradient(self, weights: Tensor, batch: BatchRows, out: Tensor, fill: bool) -> StepResult:
        if self._closed_form and not batch.custom_loss:
            return self._closed_form.gradient(weights, batch, out, fill)
        if batch.examples and not all(map(self.compiled.fits, batch.examples[0])):
            plain = TreeObjective(replace(self.problem, form=None))
            return plain.gradient(weights, batch, out, fill=True)
        x, targets = self._load_trees(batch)
        references = batch.custom_loss.references if batch.custom_loss else {}
        others = {
            k: self._by_client(*self.compiled.forward(v, x, None)) for k, v in references.items()
        }
        outputs, features = self.compiled.forward(weights, x, batch.dropout_keys)

        changes_logits = self.compiled.chain.ends_in_log_softmax or (
            self.network.output_format.one_logit_axis is not None
        )
        if not (batch.custom_loss or self.problem.task.couples_rows or changes_logits):
            stacked = trees.stack(targets)
            self.compiled.backward(self._errors(outputs, stacked, batch.scale), None, out)
            return self._losses(outputs, stacked), None

        leaves = outputs.requires_grad_(), features.requires_grad_()
        with torch.enable_grad():
            forwards = self._by_client(*leaves)
            trained, logged = client_losses(self.problem.task, batch, x, targets, forwards, others)
        errors, feature_errors = torch.autograd.grad(
            trained, leaves, batch.scale, allow_unused=True
        )
        errors = torch.zeros_like(outputs) if errors is None else errors
        self.compiled.backward(errors, feature_errors, out)
        return logged, None

    def _load_trees(self, batch: BatchRows) -> tuple[Tensor, list]:
        """Return the inputs as one tensor, and each client's targets, which may be any tree."""
        if batch.examples:
            return torch.stack(batch.examples[0]), batch.examples[1]
        x, targets = self.load(batch)
        return x, list(targets)

    def _by_client(self, outputs: Tensor, features: Tensor) -> list[Forward]:
        """Bring the results into the form in which a loss gets them, and may change them."""
        dtype, for_task = self.network.inputs.dtype, self.network.output_format
        pairs = zip(map(self.compiled.finish, outputs), features, strict=True)
        return [Forward(for_task(of_module, dtype), inputs) for of_module, inputs in pairs]
