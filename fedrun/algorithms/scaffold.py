"""SCAFFOLD: Karimireddy et al., Stochastic Controlled Averaging for Federated Learning,
ICML 2020, with its option II for the control variates.
"""

from torch import Tensor

from fedrun import Algorithm, Clients, Server, Settings, Update, UsageError


class Scaffold(Algorithm):
    """Corrects client drift with control variates: c on the server, and cᵢ on client i.

    A client adds c − cᵢ to its gradient. After K steps with the learning rate η, it sets
    cᵢ ← cᵢ − c + (θ − w)/(Kη).
    """

    client_state = ("c",)
    server_state = ("c",)

    def client_update(self, clients: Clients) -> Update:
        c, c_i = clients.server_state["c"], clients.state["c"]
        delta = clients.start - clients.train(offset=c - c_i)
        change = delta / (clients.steps * clients.lr) - c
        c_i += change
        return {"delta": delta, "change": change}

    def server_gradient(self, mean: dict[str, Tensor], server: Server) -> Tensor:
        # This keeps c the weighted mean of cᵢ over all clients, drawn or not.
        server.state["c"] += server.share * server.population_mean["change"]
        return mean["delta"]

    def check(self, settings: Settings) -> list[str]:
        if settings.client.momentum or settings.client.optimizer != "sgd":
            raise UsageError(
                "SCAFFOLD's variates assume plain SGD. Set client.optimizer=sgd client.momentum=0."
            )
        return []
