"""Classification with a focal loss, also scored by the recall of the worst class."""

from fedrun.tasks import Multiclass


class Focal(Multiclass):
    metric_directions = {"worst_recall": "higher"}

    def __init__(self, gamma: float = 2.0):
        self.gamma = gamma

    def loss(self, outputs, targets):
        log_p = -super().loss(outputs, targets)  # of the true class, [rows]
        return -((1 - log_p.exp()).clamp(min=1e-6) ** self.gamma) * log_p

    def metrics(self, counts):
        hits, actual = counts["confusion"].diagonal(), counts["confusion"].sum(1)
        return super().metrics(counts) | {"worst_recall": (hits / actual)[actual > 0].min()}
