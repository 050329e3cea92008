"""Suggest the key that a user meant. When in doubt, suggest nothing."""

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


def suggest_keys(key: str, known: Sequence[str]) -> list[str]:
    group, name = _split_group(key.lower().replace("-", "_"))
    name = _translate(name, _NAMES)
    if name in known and name != key:  # For example, client.num_rounds means rounds.
        return [name]
    if not group:
        name = _translate(name, _GROUPS)
        same_name = [other for other in known if other.endswith(f".{name}")]
        return same_name or _closest(name, [other for other in known if "." not in other])
    groups = sorted({other.partition(".")[0] for other in known if "." in other})
    group = (_closest(group, groups) or [group])[0]
    within = [other.partition(".")[2] for other in known if other.startswith(f"{group}.")]
    # Other groups are not searched, since a name could mean something else there, as epsilon does.
    return [f"{group}.{match}" for match in _closest(name, within)]


def _split_group(key: str) -> tuple[str, str]:
    """Split a key into its group and its name, also where _ joins them, as in server_lr."""
    group, _, name = key.rpartition(".")
    first, _, rest = name.partition("_")
    is_whole = _translate(name, _NAMES) != name
    if rest and not is_whole and _translate(first, _GROUPS) in _GROUPS:
        group, name = first, rest
    return _translate(group, _GROUPS), name


def _translate(word: str, synonyms: dict[str, str]) -> str:
    for name, others in synonyms.items():
        if word in others.split():
            return name
    return word


def _closest(word: str, known: Sequence[str]) -> list[str]:
    return difflib.get_close_matches(word, known, n=1, cutoff=0.8)
