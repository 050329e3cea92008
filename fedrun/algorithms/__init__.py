"""One file per algorithm."""

from fedrun.algorithms.base import Algorithm
from fedrun.algorithms.fedavg import FedAvg
from fedrun.algorithms.fednova import FedNova
from fedrun.algorithms.fedpa import FedPA
from fedrun.algorithms.fedprox import FedProx
from fedrun.algorithms.scaffold import Scaffold
from fedrun.config.schema import Algo
from fedrun.errors import UsageError, nearest
from fedrun.parts import usercode

_BUILT_IN: dict[str, type[Algorithm]] = {
    **dict.fromkeys(
        ["fedavg", "fedavgm", "fedadagrad", "fedadam", "fedyogi", "centralized"], FedAvg
    ),
    "fedpa": FedPA,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fednova": FedNova,
}


def build_algorithm(config: Algo) -> Algorithm:
    if config.name == "custom":
        target = usercode.load(str(config._target_), "algo._target_")
    elif config.name in _BUILT_IN:
        target = _BUILT_IN[config.name]
    else:
        hint = nearest(config.name, _BUILT_IN) or " For your own code, the name is custom."
        raise UsageError(f"algo.name={config.name} is not an algorithm.{hint}")
    algorithm = usercode.call(target, config)
    if not isinstance(algorithm, Algorithm):
        raise UsageError(f"algo._target_={config._target_} must subclass fedrun.Algorithm.")
    return algorithm
