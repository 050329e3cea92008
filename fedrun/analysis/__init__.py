"""Figures and extra metrics that describe a run without affecting its training."""

from torch import nn

from fedrun.analysis.least_squares import LeastSquares
from fedrun.analysis.ntk import NtkObserver
from fedrun.analysis.observer import Observer
from fedrun.config.schema import Settings
from fedrun.data.federated import FederatedData


def observer_for(settings: Settings, data: FederatedData, initial: nn.Module) -> Observer:
    if settings.ntk.enabled:
        return NtkObserver(settings, data, initial)
    if settings.data.traits.has_known_optimum and settings.model.traits.is_linear:
        return LeastSquares(settings, data)
    return Observer()
