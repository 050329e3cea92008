"""Score the posterior predictive, which is the mean prediction over draws from the posterior."""

from dataclasses import replace

import torch
from torch import Tensor

from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.part import Named
from fedrun.contracts.task import Task
from fedrun.engine.local.plan import Plan
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.scoring.ensemble import Ensemble, draw_weights, noise_units
from fedrun.engine.scoring.passes import EvalPass, PassRunner, sample_pass
from fedrun.engine.scoring.tally import Scores
from fedrun.engine.state import State
from fedrun.parts.hooks import overrides

_PREFIXES = {"test": "posterior", "val": "posterior/val"}


class PosteriorEvaluator:
    """Logs `posterior/...`. For a regression, that includes the noise that `predict` needs."""

    def __init__(self, plan: Plan, algorithm: Algorithm, task: Task, ranks: Ranks) -> None:
        self._plan, self._algorithm, self._task, self._ranks = plan, algorithm, task, ranks
        is_formatted = not plan.network.output_format.is_untouched
        self._units = noise_units(plan.data.preparation) if is_formatted else {}
        self.test_counts: Named = {}  # from the latest evaluation

    def measure(self, state: State, passes: dict[str, EvalPass]) -> Scores:
        plan, count = self._plan, self._plan.settings.eval.samples
        is_due = count or (self._units and state.is_last(plan.settings))
        if not (is_due and overrides(self._algorithm, Algorithm, "posterior_draws")):
            return {}
        draws = draw_weights(self._algorithm, state, plan.settings, max(count, 1))
        if draws is None:
            return {}
        module, is_linearized = plan.network.module, self._algorithm.linearizes_draws
        ensemble = Ensemble(module, plan.data.task, draws, is_linearized)
        metrics: Scores = {}
        if self._units:
            noise = self._estimate_noise(state)
            ensemble = replace(ensemble, noise=noise.to(draws))
            for (tag, unit), value in zip(self._units.items(), noise.tolist(), strict=True):
                metrics[tag] = unit * value
        if not count:
            return metrics

        runner = PassRunner(plan, self._task, ensemble.mean_outputs)
        runner.set_model(state.model_weights, state.buffers)
        for split, prefix in _PREFIXES.items():
            if split in passes:
                tally = runner.run(EvalPass(passes[split].split, passes[split].rows, False))
                tally.merge_ranks(self._ranks)
                metrics |= {f"{prefix}/{name}": value for name, value in tally.scores().items()}
                if split == "test":
                    self.test_counts = tally.counts
        return metrics

    def _estimate_noise(self, state: State) -> Tensor:
        """Return each target's root mean squared residual, on validation rows if there are any."""
        data = self._plan.data
        runner = PassRunner(self._plan, _Residuals())
        runner.set_model(state.model_weights, state.buffers)
        tally = runner.run(sample_pass(data.held_out.get("val", data.train)))
        return (tally.counts["squares"] / tally.examples).sqrt()


class _Residuals(Task):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.zeros(len(outputs))

    def counts(self, outputs: Tensor, targets: Tensor) -> Named:
        return {"squares": (outputs - targets).double().square().flatten(1).sum(0)}
