"""One file per paper. A new one needs no entry here: released plug-ins import these names."""

from fedrun.algorithms.base import Algorithm
from fedrun.algorithms.fedavg import FedAvg
from fedrun.algorithms.fednova import FedNova
from fedrun.algorithms.fedpa import FedPA
from fedrun.algorithms.fedprox import FedProx
from fedrun.algorithms.scaffold import Scaffold

__all__ = ["Algorithm", "FedAvg", "FedNova", "FedPA", "FedProx", "Scaffold"]
