"""Figures and extra metrics that describe a run without affecting its training."""

from fedrun.analysis.least_squares import DistanceToOptimum, has_known_optimum
from fedrun.analysis.ntk.empirical import EmpiricalObserver
from fedrun.analysis.ntk.theorem import TheoremObserver
from fedrun.analysis.observer import Observer
from fedrun.engine.setup.experiment import Experiment


def observer_for(experiment: Experiment) -> Observer:
    settings = experiment.settings
    if settings.ntk.kernel == "empirical":
        return EmpiricalObserver(experiment)
    if settings.ntk.enabled:
        return TheoremObserver(experiment)
    return DistanceToOptimum(experiment) if has_known_optimum(settings) else Observer()
