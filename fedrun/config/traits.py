"""Traits are facts in a part's YAML file. Other code checks them instead of the part's name."""

import pkgutil
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from fedrun.config.setting import Setting
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import usercode


@dataclass(frozen=True)
class Traits:
    """A part's traits. Each default is the safe answer for a part that declares nothing."""

    printed_name: str = ""  # in plots and in tables for a paper, such as FedAvg

    # Algorithms. A sweep computes rounds that equal FedAvg's once for all of its jobs.
    fedavg_rounds: Literal["none", "burn_in", "all"] = "none"
    burn_in_tags: dict[str, float] = field(default_factory=dict)  # logged in each burn-in round

    # Models.
    hooks: str = "fedrun.contracts.model.ModelHooks"  # its subclass, as `module.name`
    is_linear: bool = False  # It consists of one linear layer.
    trains_one_layer: bool = False
    reads_token_ids: bool = False
    needs_sequences: bool = False  # The order of a row's values matters to it.
    brings_tokenizer: bool = False
    is_from_library: bool = False  # It is built in, but is checked and seeded as a user's model is.
    recipe: str | None = None  # its file in configs/model_recipe/
    only_task: str | None = None  # the only kind of task that it can learn
    uses_settings: list[str] = field(default_factory=list)  # keys of other groups that it reads

    # Tasks. These describe the data that is read for the task, also under a user's loss.
    has_labels: bool = False  # Rows can be stratified and partitioned by their labels.
    one_class_per_row: bool = False
    takes_logits: bool = False
    averages_outputs: bool = False  # The loss is a mean over the outputs, and not their sum.
    predicts_quantities: bool = False  # The targets may be standardised.
    usual_model: str | None = None  # the model to offer if the chosen one does not fit

    # Data sets.
    holds_any_targets: bool = False  # A plain loss function gets its targets as they were saved.
    may_hold_token_ids: bool = False
    holds_out_clients: bool = False  # data.split_by=auto then means `client`.
    has_known_optimum: bool = False  # It is a least-squares problem.
    model_recipe_prefix: str = ""  # It has variants of some files in configs/model_recipe/.

    # Partitions.
    needs_labels: bool = False
    keeps_client_ids: bool = False  # Its clients are the data's own, in every split.
    comes_before_split: bool = False  # It gets all rows that were read, and may leave some out.

    # Participations and stages.
    samples_independently: bool = False  # Each client joins with the same probability.
    is_asynchronous: bool = False  # Clients may start from the θ of earlier rounds.
    changes_nothing: bool = False  # The stage passes every update on as it is.
    budget: str = ""  # the privacy setting that gives ε for all rounds together
    epsilon_depends_on: list[str] = field(default_factory=list)  # keys of other groups

    def load_hooks(self) -> Any:
        if self.hooks.startswith("fedrun."):
            return pkgutil.resolve_name(self.hooks)()
        return usercode.load(self.hooks, "_traits_.hooks")()


_RULES = {trait.name: Setting.from_field(trait) for trait in fields(Traits)}


def check_traits(traits: Any, source: str) -> dict[str, Any]:
    if not isinstance(traits, dict):
        raise UsageError(f"{source}: _traits_ must look like {{is_linear: true}}.")
    checked = {}
    for name, value in traits.items():
        if name not in _RULES:
            hint = did_you_mean(str(name), _RULES) or f" The traits are {', '.join(_RULES)}."
            raise UsageError(f"{source}: there is no trait {name}.{hint}")
        checked[name] = _RULES[name].check(f"{source}: the trait {name}", value)
    return checked
