"""Skew over coarse labels and within each, as in federated CIFAR-100 (Reddi et al., 2021)."""

import numpy as np
from numpy.random import Generator

from fedrun import Division
from fedrun.errors import UsageError
from fedrun.partitions import drawing
from fedrun.partitions.drawing import log_gamma, softmax


def pachinko(
    labels: np.ndarray,
    coarse: np.ndarray | None,
    clients: int,
    alpha: float,
    fine_alpha: float,
    rng: Generator,
) -> Division:
    """Draw each client's Dirichlet shares of the coarse labels, and of the classes within each."""
    drawing.check_enough_rows(len(labels), clients)
    if coarse is None:
        raise UsageError("partition=pachinko needs CIFAR-100's coarse labels. Use dirichlet.")
    ranks = drawing.rank_by_class(labels, rng)
    present, counts = np.unique(labels, return_counts=True)
    drawing.check_shares_fit(clients, len(counts))
    members = coarse[present] == np.unique(coarse[present])[:, None]  # [coarse labels, classes]
    coarse_logits = log_gamma(np.full((clients, len(members)), alpha), rng)
    fine_logits = log_gamma(np.full((clients, len(counts)), fine_alpha), rng)

    def shares(ids: np.ndarray, has_rows: np.ndarray) -> np.ndarray:
        group_has_rows = (members & has_rows).any(1)
        group_shares = softmax(coarse_logits[ids], group_has_rows)
        result = np.zeros((len(ids), len(counts)))
        for group in np.flatnonzero(group_has_rows):
            in_group = members[group]
            fine_shares = softmax(fine_logits[ids][:, in_group], has_rows[in_group])
            result[:, in_group] = group_shares[:, [group]] * fine_shares
        return result

    owners = drawing.take_turns(counts, clients, shares, rng)[ranks]
    return Division(owners, f"α={alpha:g} on coarse labels, {fine_alpha:g} within")
