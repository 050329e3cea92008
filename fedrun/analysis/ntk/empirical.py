"""Log FL-NTK's diagnostics for any model, through the empirical kernel H(t,k) = J(θₜ)J(w_k)ᵀ.

The forecast is a second run beside the real one, with the same cohorts and batches, on the model
linearised at its start. No checkpoint holds it, so a resumed run first trains it again.
"""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fedrun.analysis.ntk.rows import MeasuredRows, count_rows
from fedrun.analysis.ntk.summary import describe_forecast, plot_spectra
from fedrun.analysis.observer import Observer
from fedrun.contracts.algorithm import Algorithm, Update
from fedrun.contracts.clients import Clients
from fedrun.engine.gradients.objective import Workspace
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.round.train import train_clients
from fedrun.engine.setup.checks import check_linearizes
from fedrun.engine.setup.engine import Engine, first_state
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import limits
from fedrun.support.tags import History, Metrics

_COLUMNS_AT_ONCE = 2**14


class EmpiricalObserver(Observer):
    def __init__(self, experiment: Experiment) -> None:
        super().__init__()
        _check_run(experiment)
        self._experiment, self._count = experiment, count_rows(experiment)
        side = self._count * experiment.network.output_format.values_per_row
        epochs = experiment.settings.client.epochs
        limits.check_fits(24 * epochs * side**2, f"A kernel for each of {epochs:,} local epochs")
        self.charts["FL-NTK"] = {
            "error and forecast": ["ntk/(error|forecast)"],
            "kernel drift": ["ntk/(kernel_drift|asymmetry)"],
        }

    @torch.no_grad()
    def start(self, engine: Engine) -> None:
        # Only rank 0 observes, and it must leave the memory of the real run's steps alone.
        trainer = replace(engine.runner.trainer, workspace=Workspace())
        self._linear_state = initial = first_state(self._experiment, None)
        self._draw(initial)  # This refuses a participation that asks for losses.
        self._rows = MeasuredRows(trainer, self._count)
        self._first_residual = self._rows.outputs_and_residuals(initial)[1].norm()
        jacobian = self._rows.jacobian(initial, initial.weights)
        self.h0 = _inner_products(jacobian, jacobian)
        spectrum = torch.linalg.eigvalsh(self.h0).cpu()
        self.spectrum = spectrum.where(spectrum > 1e-10 * spectrum[-1], 0)
        singular = "" if self.spectrum[0] else f" (its rank is {self.spectrum.count_nonzero():,})"
        self.header["kernel"] = (
            f"empirical, {len(self.h0):,}×{len(self.h0):,} on {self._count:,} rows; "
            f"λ = {self.spectrum[0]:.4g}{singular}, ‖H(0)‖_F = {self.spectrum.norm():.4g}"
        )

        plan = replace(
            trainer.plan,
            network=trainer.plan.network.linearized(initial.weights),
            trace=None,
            compiled=None,
            why_no_subspace="linearised",
            why_not_batched="linearised",
            takes_trees=True,
            couples_rows=True,  # This rules out CUDA graphs.
            padded=False,
        )
        self._linear_runner = replace(
            engine.runner, trainer=replace(trainer, plan=plan), ranks=Ranks()
        )
        self._linear_rows = MeasuredRows(self._linear_runner.trainer, self._count)

    @torch.no_grad()
    def measure(self, before: State, after: State, history: History) -> Metrics:
        runner, settings = self._linear_runner, self._experiment.settings
        while self._linear_state.round < after.round:
            self._linear_state, _ = runner.run(self._linear_state, self._draw(self._linear_state))
        outputs, residuals = self._rows.outputs_and_residuals(after)
        forecast, forecast_residuals = self._linear_rows.outputs_and_residuals(self._linear_state)
        metrics = {
            "error": residuals.square().sum(),
            "forecast": forecast_residuals.square().sum(),
            "forecast_miss": (outputs - forecast).norm() / self._first_residual,
            "lambda_min": self.spectrum[0],
        }
        if self.spectrum[0]:
            metrics["kappa"] = self.spectrum[-1] / self.spectrum[0]
        if after.round and (after.round % settings.eval.every == 0 or after.is_last(settings)):
            kernels = self._kernels(before)
            metrics["kernel_drift"] = torch.linalg.matrix_norm(kernels - self.h0).max()
            metrics["asymmetry"] = torch.linalg.matrix_norm(kernels - kernels.mT).max()
        return {f"ntk/{name}": float(value) for name, value in metrics.items()}

    def _draw(self, state: State) -> DrawnCohort:
        def refuse(_state: State, _ids: np.ndarray) -> NoReturn:
            problem = (
                "The forecast needs the run's cohorts, and these depend on the model's losses."
            )
            raise UsageError(problem, {"participation": "uniform"})

        return self._experiment.sampler.draw(state, refuse)

    def _kernels(self, state: State) -> Tensor:
        """Train the round after `state` again, and return H(t,k) at θ and after each epoch."""
        at_theta, rows = self._rows.jacobian(state, state.weights), self._rows
        config = self._experiment.settings.client
        # If an epoch is one step, as in the theorem, no step ever uses the last epoch's weights.
        is_one_step = config.batch_size == "full" and not config.steps_per_epoch
        epochs = range(1, config.epochs if is_one_step else config.epochs + 1)
        # The columns of a client that does not train in this round stay at θ.
        kernels = _inner_products(at_theta, at_theta).repeat(len(epochs) + 1, 1, 1)
        by_row = kernels.view(len(kernels), len(at_theta), self._count, -1)
        trainer = replace(rows.trainer, algorithm=_Retracing(epochs), workspace=Workspace())
        for ids, result in train_clients(trainer, Ranks(), state, self._draw(state), None):
            for position, client in enumerate(ids):
                owned = np.flatnonzero(rows.clients == client)
                for epoch in epochs if len(owned) else ():
                    local = rows.jacobian(state, result.update[str(epoch)][position], owned)
                    columns = by_row[epoch, :, owned[0] : owned[-1] + 1]
                    columns.copy_(_inner_products(at_theta, local).view_as(columns))
        return kernels

    def figures(self, history: History) -> dict[str, Figure]:
        return plot_spectra({"H(0)": self.spectrum})

    def conclusion(self, history: History) -> str:
        return describe_forecast(history)


@dataclass
class _Retracing(Algorithm):
    """Trains as FedAvg does, and returns the weights after each epoch."""

    epochs: range

    def client_update(self, clients: Clients) -> Update:
        weights: Update = {str(epoch): clients.train(1) for epoch in self.epochs}
        return weights | {"delta": clients.start - clients.weights}


def _inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return left·rightᵀ in float64, without a whole copy of either in that precision."""
    total = left.new_zeros(len(left), len(right), dtype=torch.float64)
    for a, b in zip(left.split(_COLUMNS_AT_ONCE, 1), right.split(_COLUMNS_AT_ONCE, 1), strict=True):
        total.addmm_(a.double(), b.double().T)
    return total


def _check_run(experiment: Experiment) -> None:
    settings, network, algorithm = experiment.settings, experiment.network, experiment.algorithm
    fixes: dict[str, object] = {}
    hooks = "client_update", "change_batch", "local_parameters"
    if any(overrides(algorithm, Algorithm, hook) for hook in hooks):
        fixes["algo"] = "fedavg"
    for stage in (settings.attack, settings.privacy):
        if not stage.traits.changes_nothing:
            fixes[stage.config_group] = "none"
    if settings.participation.traits.is_asynchronous:
        fixes["participation"] = "uniform"
    if settings.start_from:
        fixes["start_from"] = None
    if fixes:
        raise UsageError("The empirical kernel follows FedAvg's local steps from round 0.", fixes)
    if network.has_batch_norm:
        raise UsageError(
            "Under BatchNorm a row's outputs depend on the rest of its batch, so the rows have no "
            "kernel. Use a model with GroupNorm or LayerNorm, or with no normalisation."
        )
    if not network.output_format.has_logits:
        raise UsageError("The empirical kernel needs a model whose outputs are one tensor.")
    check_linearizes(network, experiment.data)
