"""The server's optimisers (Reddi et al., Adaptive Federated Optimization, ICLR 2021), and the
clients' learning rate by round.
"""

import math

import torch
from torch import Tensor

from fedrun.config import schema


def server_step(
    config: schema.Server, theta: Tensor, delta: Tensor, state: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """New weights and state. The old ones stay whole, for a checkpoint in mid-round."""

    def last(name: str) -> Tensor:
        return state[name] if name in state else torch.zeros_like(theta)

    beta, beta2 = config.momentum, config.beta2
    if config.optimizer == "sgd":
        m = delta.add(last("m"), alpha=beta) if beta else delta
        return theta.add(m, alpha=-config.lr), {"m": m} if beta else {}

    v = last("v")
    if config.optimizer == "adagrad":
        m, new = delta, {"v": v.addcmul(delta, delta)}
    else:
        m, square = last("m").lerp(delta, 1 - beta), delta.square()
        if config.optimizer == "adam":
            new = {"m": m, "v": v.lerp(square, 1 - beta2)}
        else:
            new = {"m": m, "v": v.addcmul(square, (v - square).sign_(), value=beta2 - 1)}
    return theta.addcdiv(m, new["v"].sqrt().add_(config.epsilon), value=-config.lr), new


def client_lr(config: schema.Client, round: int, rounds: int) -> float:
    if config.schedule == "exponential":
        return config.lr * config.lr_decay ** (round - 1)
    if config.schedule == "cosine":
        return config.lr * (1 + math.cos(math.pi * (round - 1) / max(rounds, 1))) / 2
    return config.lr
