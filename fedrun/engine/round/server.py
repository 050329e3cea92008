"""The server: what a part sees of it, and its optimisers (Reddi et al., Adaptive Federated
Optimization, ICLR 2021).
"""

import torch
from torch import Tensor

from fedrun.config.schema import ServerSettings, Settings
from fedrun.contracts.part import Named
from fedrun.contracts.server import Server
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.state import cloned
from fedrun.support import seeds


def server_for(
    group: str, settings: Settings, members: DrawnCohort, start: Tensor, state: Named
) -> Server:
    return Server(
        round=members.round,
        share=members.share,
        state=cloned(state),
        start=start,
        ids=members.ids.tolist(),
        shares=torch.tensor(members.shares).to(start),
        rng=seeds.generator(settings.seed, f"{group} server", members.round),
    )


def optimizer_step(
    config: ServerSettings, theta: Tensor, delta: Tensor, state: Named
) -> tuple[Tensor, Named]:
    """New weights and state. The old ones stay whole, for a checkpoint in mid-round."""

    def last(name: str) -> Tensor:
        return state[name] if name in state else torch.zeros_like(theta)

    lr, beta, beta2 = config.lr, config.momentum, config.beta2
    if config.optimizer == "sgd":
        m = delta.add(last("m"), alpha=beta) if beta else delta
        return theta.add(m, alpha=-lr), {"m": m} if beta else {}

    v = last("v")
    if config.optimizer == "adagrad":
        m, new = delta, {"v": v.addcmul(delta, delta)}
    else:
        m, square = last("m").lerp(delta, 1 - beta), delta.square()
        if config.optimizer == "adam":
            new = {"m": m, "v": v.lerp(square, 1 - beta2)}
        else:
            new = {"m": m, "v": v.addcmul(square, (v - square).sign_(), value=beta2 - 1)}
        if config.bias_correction:
            # In the rate, as Keras has it. torch.optim.Adam's ε is this one over √(1 − β₂ᵗ).
            t = int(state.get("steps", 0)) + 1
            lr, new["steps"] = lr * (1 - beta2**t) ** 0.5 / (1 - beta**t), torch.tensor(t)
    return theta.addcdiv(m, new["v"].sqrt().add_(config.epsilon), value=-lr), new
