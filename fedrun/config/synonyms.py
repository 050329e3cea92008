"""From a key that does not exist to the one that was meant. No guess beats a wrong one."""

import difflib
from collections.abc import Sequence

# What Flower, pfl, FedML and the papers' own code call a group, or a setting within its group.
_GROUPS = {
    "client": "local clients train training",
    "server": "central global",
    "algo": "algorithm strategy method",
    "data": "dataset",
    "privacy": "dp",
    "eval": "evaluation evaluate",
}
_NAMES = {
    "lr": "learning_rate eta step_size",
    "epochs": "num_epochs epoch ep epochs_per_round",
    "batch_size": "bs batch batchsize",
    "weight_decay": "wd",
    "optimizer": "optimiser opt optim",
    "noise": "noise_multiplier",
    "clip": "clipping_norm clipping_bound clip_norm",
    "mu": "proximal_mu",
    "every": "frequency freq interval",
    "cohort": "clients_per_round client_num_per_round cohort_size fraction_fit fraction_train frac",
    "rounds": "num_rounds num_server_rounds comm_round total_rounds central_num_iterations",
    "partition.clients": "num_clients n_clients num_users client_num_in_total num_supernodes",
}


def meant_by(key: str, known: Sequence[str]) -> list[str]:
    group, name = _split(key.lower().replace("-", "_"))
    name = _ours(name, _NAMES)
    if name in known and name != key:  # one of the run's own, such as client.num_rounds
        return [name]
    if not group:
        name = _ours(name, _GROUPS)
        same_name = [other for other in known if other.endswith(f".{name}")]
        return same_name or _typos(name, [other for other in known if "." not in other])
    groups = sorted({other.partition(".")[0] for other in known if "." in other})
    group = next(iter(_typos(group, groups)), group)
    within = [other.partition(".")[2] for other in known if other.startswith(f"{group}.")]
    if found := _typos(name, within):
        return [f"{group}.{found[0]}"]
    # The name of a setting in another group could mean something else, as epsilon does.
    return []


def _split(key: str) -> tuple[str, str]:
    """local_epochs and server_lr name their group too."""
    group, _, name = key.rpartition(".")
    first, _, rest = name.partition("_")
    is_whole = _ours(name, _NAMES) != name
    if rest and not is_whole and _ours(first, _GROUPS) in _GROUPS:
        group, name = first, rest
    return _ours(group, _GROUPS), name


def _ours(word: str, synonyms: dict[str, str]) -> str:
    return next((ours for ours, theirs in synonyms.items() if word in theirs.split()), word)


def _typos(word: str, known: Sequence[str]) -> list[str]:
    return difflib.get_close_matches(word, known, n=1, cutoff=0.8)
