"""FedAvg with each client's delta clipped to the norm tau."""

import fedrun


class Clipped(fedrun.Algorithm):
    def __init__(self, tau: float):
        self.tau = tau

    def client_update(self, clients: fedrun.Clients):
        delta = clients.start - clients.train()  # [clients, parameters]
        norm = delta.norm(dim=1, keepdim=True)
        return {
            "delta": delta * (self.tau / norm).clamp(max=1),
            "clipped/share": norm > self.tau,  # a name with a slash is logged
        }
