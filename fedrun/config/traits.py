"""Facts that a part declares under `_traits_` in its YAML file, so that no other code names it."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Traits:
    """Each default is the safe answer for a part that declares nothing."""

    # Algorithms. A sweep computes rounds that equal FedAvg's once for all of its jobs.
    fedavg_rounds: Literal["none", "burn_in", "all"] = "none"
    burn_in_tags: dict[str, float] = field(default_factory=dict)  # logged in each burn-in round

    # Models.
    hooks: str = "fedrun.contracts.model.ModelHooks"
    is_linear: bool = False  # It consists of one linear layer.
    trains_one_layer: bool = False
    reads_token_ids: bool = False
    needs_sequences: bool = False  # The order of a row's values matters to it.
    brings_tokenizer: bool = False
    only_task: str | None = None
    uses_settings: list[str] = field(default_factory=list)  # keys of other groups that it reads

    # Data sets.
    may_hold_token_ids: bool = False
    holds_out_clients: bool = False  # data.split_by=auto then means `client`.
    has_known_optimum: bool = False  # It is a least-squares problem.
    model_recipe_prefix: str = ""  # It has variants of some files in configs/model_recipe/.

    # Participations and stages.
    samples_independently: bool = False  # Each client joins with the same probability.
    changes_nothing: bool = False
