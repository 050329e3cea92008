"""Logit adjustment: each client shifts the logits by the log of its own label counts."""

import fedrun


class LogitAdjusted(fedrun.Algorithm):
    def __init__(self, strength: float = 1.0):
        self.strength = strength

    def client_update(self, clients: fedrun.Clients):
        return {"delta": clients.start - clients.train(loss=self.adjusted_loss)}

    def adjusted_loss(self, batch: fedrun.Batch):
        shift = (batch.label_counts + 1).log()  # [classes]; the 1 is for classes that it lacks
        return batch.loss(batch.outputs + self.strength * shift)  # [rows]
