"""Predict with weights that were drawn from a posterior."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrun.config import catalog
from fedrun.config.schema import Settings
from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.layout import Layout
from fedrun.contracts.task import logits_of
from fedrun.data.prepare.preparation import Preparation
from fedrun.data.prepare.scaling import TargetScaling
from fedrun.engine.network.derivatives import Arguments, linearize
from fedrun.engine.state import State, clone_tensors
from fedrun.errors import UsageError
from fedrun.support import limits, seeds, trees


@dataclass(frozen=True)
class Ensemble:
    """A module with several sets of weights. The module itself must hold the posterior's mean."""

    module: nn.Module
    task: str  # "multiclass", "multilabel" or "regression"
    draws: Tensor  # [draws, parameters]
    is_linearized: bool
    noise: Tensor | float = 1.0  # each target's standard deviation in a regression, as trained

    def outputs(self, number: int, arguments: Arguments) -> Tensor:
        """Return the logits or predictions under one draw."""
        weights, arguments = Layout(self.module).views(self.draws[number]), trees.copy(arguments)
        if not self.is_linearized:
            return logits_of(functional_call(self.module, weights, *arguments))
        mean = {k: v.detach() for k, v in self.module.named_parameters() if k in weights}
        at_mean, change = linearize(self.module, mean, weights, arguments)
        # The curvature took the loss for a negative log-likelihood. That holds for a regression
        # only with noise of 1, and for tags only if the loss is their sum, and not their mean.
        if catalog.traits_of("task", self.task).averages_outputs:
            return at_mean + change / math.sqrt(change[0].numel())
        return at_mean + change * self.noise

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the outputs under each draw, [draws, rows, ...]."""
        return torch.stack([self.outputs(draw, (args, kwargs)) for draw in range(len(self.draws))])

    def mean_outputs(self, arguments: Arguments) -> Tensor:
        """Return the outputs that give the draws' mean probabilities, or their mean prediction."""
        outputs = self(*arguments[0], **arguments[1])
        traits = catalog.traits_of("task", self.task)
        if not traits.takes_logits:
            return outputs.mean(0)
        has_one_logit = outputs.ndim == 2 or outputs.shape[-1] == 1  # as a binary classifier may
        if traits.one_class_per_row and not has_one_logit:
            return outputs.log_softmax(-1).logsumexp(0) - math.log(len(outputs))
        positive, negative = (nn.functional.logsigmoid(z).logsumexp(0) for z in (outputs, -outputs))
        return positive - negative


def draw_weights(
    algorithm: Algorithm, state: State, settings: Settings, count: int
) -> Tensor | None:
    """Return the algorithm's draws for this round. They are the same in training and later."""
    weights = state.model_weights
    limits.check_fits(6 * count * weights.nbytes, f"{count:,} draws of the model's weights")
    rng = seeds.generator(settings.seed, "posterior", state.round)
    draws = algorithm.posterior_draws(weights.clone(), clone_tensors(state.server), count, rng)
    if draws is not None and (getattr(draws, "shape", ())[1:] != weights.shape or not len(draws)):
        raise UsageError("posterior_draws must return None, or the shape [draws, parameters].")
    return draws if draws is None else draws.to(weights)


def check_predictive(settings: Settings, algorithm: Algorithm, task: str, predictor: str) -> None:
    """Refuse outputs or losses whose meaning is unknown. `predictor` is "any" for such outputs."""
    traits = catalog.traits_of("task", task)
    is_known = traits.one_class_per_row or traits.averages_outputs or traits.predicts_quantities
    if not is_known or predictor == "any":
        raise UsageError(
            "A posterior's draws are averaged as classes, tags or numbers, and this run's task or "
            "loss function does not show that the outputs are one of these. In place of your "
            "own loss, use task=multiclass, task=multilabel or task=regression."
        )
    if algorithm.linearizes_draws and not (settings.task.is_built_in or traits.one_class_per_row):
        raise UsageError(
            "The spread of the draws depends on the scale of the loss, which for numbers and tags "
            "is known only for the built-in tasks. Train without your own task, or without draws."
        )


def noise_units(preparation: Preparation) -> dict[str, float]:
    """Return the tag of each regression target's noise, and what that target was divided by."""
    if not catalog.traits_of("task", preparation.task).predicts_quantities:
        return {}
    scaling = preparation.find(TargetScaling)
    units = scaling.std if scaling else [1.0] * preparation.outputs
    if len(units) == 1:
        return {"posterior/noise": units[0]}
    return {f"posterior/noise_{number}": unit for number, unit in enumerate(units, 1)}
