"""The settings that every run has. Those of a part are in its YAML file; see `catalog`."""

import pkgutil
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from fedrun.config import catalog
from fedrun.config.traits import Traits

if TYPE_CHECKING:
    from fedrun.contracts.model import ModelHooks


def setting(default: Any, doc: str, **rules: Any) -> Any:
    """`rules` are fields of `Setting`. The annotation gives the types."""
    return field(default=default, metadata={"doc": doc, **rules})


@dataclass(frozen=True)
class Choice:
    """The part that is chosen in a group, with its settings as attributes."""

    group: str
    name: str
    _target_: str | None = None  # the user's code; a built-in part's is in the catalog
    options: dict[str, Any] = field(default_factory=dict)  # the part's, and all others that are set

    @property
    def is_built_in(self) -> bool:
        return self.name != "custom"

    @property
    def declaration(self) -> catalog.Declaration:
        return catalog.built_in(self.group)[self.name]

    @property
    def traits(self) -> Traits:
        return self.declaration.traits

    @property
    def target(self) -> str:
        return str(self.declaration.target if self.is_built_in else self._target_)

    @property
    def title(self) -> str:
        return self.name if self.is_built_in else self.target

    def having(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):  # Pickle asks for such names before there are any fields.
            raise AttributeError(key)
        if key in self.options:
            return self.options[key]
        for declared in (self.declaration.settings, catalog.settings_of(self.group)):
            if key in declared:
                return declared[key].default
        raise AttributeError(f"There is no setting {self.group}.{key}.")


def _choice(group: str, name: str) -> Any:
    return field(default_factory=lambda: Choice(group, name))


@dataclass(frozen=True)
class ClientSettings:
    optimizer: Literal["sgd", "adamw"] = setting("sgd", "Fresh in every round.")
    lr: float = setting(0.1, "Learning rate in round 1.", above=0)
    momentum: float = setting(
        0.0, "Starts from zero in every round.", at_least=0, below=1, only="optimizer=sgd"
    )
    weight_decay: float = setting(0.0, "As in `torch.optim.SGD` or `AdamW`.", at_least=0)
    epochs: int = setting(5, "Local epochs per round.", above=0, at_most=10**6)
    steps_per_epoch: int | None = setting(
        None, "Batches per epoch; else one pass.", above=0, at_most=10**6
    )
    batch_size: int | Literal["full"] = setting(20, "`full` takes the whole client.", above=0)
    reduction: Literal["mean", "sum"] = setting("mean", "Of the loss over a batch.")
    class_weight: Literal["none", "balanced"] = setting(
        "none", "`balanced` gives each of a client's classes the same weight in training."
    )
    clip_norm: float | None = setting(None, "Largest norm of a batch's gradient.", above=0)
    schedule: Literal["constant", "exponential", "cosine"] = setting("constant", "By round.")
    lr_decay: float = setting(
        0.99, "Factor per round.", above=0, at_most=1, only="schedule=exponential"
    )


@dataclass(frozen=True)
class ServerSettings:
    optimizer: Literal["sgd", "adagrad", "adam", "yogi"] = setting("sgd", "Steps on the delta.")
    lr: float = setting(1.0, "Learning rate.", above=0)
    momentum: float = setting(0.0, "β.", at_least=0, below=1, only="optimizer=sgd,adam,yogi")
    beta2: float = setting(0.99, "β₂.", at_least=0, below=1, only="optimizer=adam,yogi")
    epsilon: float = setting(1e-3, "ε.", above=0, only="optimizer=adagrad,adam,yogi")
    bias_correction: bool = setting(False, "Of m and v, as in Keras.", only="optimizer=adam,yogi")
    weighting: Literal["size", "uniform"] = setting("size", "Of the clients in the mean.")


@dataclass(frozen=True)
class Data(Choice):
    """What applies to any data set is here."""

    group: str = "data"
    name: str = "digits"
    path: str | None = setting(None, "A local file or folder; replaces a download.", free=True)
    val_fraction: float = setting(0.0, "Share of the training data held out.", at_least=0, below=1)
    split_by: Literal["auto", "row", "client"] = setting(
        "auto", "What is held out; `auto` is `client` for `text` with ids, else `row`."
    )
    train_size: int | None = setting(None, "A seeded, stratified subset.", above=0)
    unit_norm: bool = setting(
        False, "Flatten, centre, and scale each row to norm 1.", condition=False
    )
    binary: bool = setting(False, "Regress on +1 for odd classes and −1 for even ones.")
    scale_targets: bool | Literal["auto"] = setting(
        "auto",
        "Train a regression on standardised targets; `auto` if they are far from order 1.",
        condition=False,
    )
    protect: bool | Literal["auto"] = setting(
        "auto", "Prepare the data without learning from clients' rows; `auto` under privacy."
    )
    public_fraction: float = setting(
        0.0, "Share of the clients that are public and only prepare the data.", at_least=0, below=1
    )


@dataclass(frozen=True)
class Partition:
    name: Literal["auto", "dirichlet", "iid", "pachinko", "shards", "classes", "natural"] = setting(
        "auto", "Set by `partition=`."
    )
    seed: int | None = setting(None, "Seeds the splits and clients; else `seed`.", at_least=0)
    clients: int = setting(
        10, "Number of clients.", above=0, only="name=auto,dirichlet,iid,pachinko,shards,classes"
    )
    alpha: float = setting(
        0.5, "Smaller is more skewed.", above=0, only="name=auto,dirichlet,pachinko"
    )
    convention: Literal["prior", "symmetric", "per_class"] = setting(
        "prior", "What `alpha` means.", only="name=auto,dirichlet"
    )
    fine_alpha: float = setting(10.0, "Within a coarse label.", above=0, only="name=pachinko")
    shards: int = setting(2, "Shards per client.", above=0, only="name=shards")
    classes: int = setting(1, "Classes per client.", above=0, only="name=classes")


@dataclass(frozen=True)
class EvalSettings:
    every: int = setting(1, "Rounds between evaluations; the last has one.", above=0, free=True)
    train: bool = setting(False, "Add `train/global_loss`.", free=True)
    max_examples: int | None = setting(
        None, "One fixed subset of each split.", above=0, condition=True
    )
    final: bool = setting(False, "End with the whole splits, as `final/...`.", free=True)
    clients: bool | Literal["auto"] = setting(
        "auto",
        "Score each client; `auto` for personal models and up to 50 natural clients.",
        free=True,
    )
    finetune_epochs: int = setting(
        0, "Each client tunes a copy before it is scored.", at_least=0, at_most=10**6
    )


@dataclass(frozen=True)
class StopSettings:
    patience: int | None = setting(None, "Rounds without a better value.", above=0)
    target: float | None = setting(None, "A value that is good enough.")
    metric: str | None = setting(None, "A tag; else the validation macro-F1, or loss.")
    bars: list | None = setting(None, "`[[round,value],...]`: ends there if the score is worse.")


@dataclass(frozen=True)
class CheckpointSettings:
    every: int | Literal["auto"] = setting(
        "auto", "Rounds; `auto` goes by time.", above=0, free=True
    )


@dataclass(frozen=True)
class EngineSettings:
    batch_clients: int | Literal["auto"] = setting(
        "auto", "Most clients trained as one model; 1 is one at a time.", above=0, free=True
    )
    subspace: bool = setting(True, "Train `lr` in the span of a client's rows.", free=True)


@dataclass(frozen=True)
class NtkSettings:
    enabled: bool = setting(False, "Log the FL-NTK quantities.")


@dataclass(frozen=True)
class Settings:
    seed: int = setting(0, "Seeds weights, cohorts, batches and noise.", at_least=0)
    rounds: int = setting(
        100, "0 evaluates the initial model.", at_least=0, free=True, condition="open_epsilon"
    )
    cohort: int | Literal["all"] = setting(
        10, "Clients per round.", above=0, condition="open_epsilon"
    )
    name: str | None = setting(None, "Folder under `outputs/`.", free=True)
    label: str | None = setting(None, "The method's name in tables and legends.", free=True)
    start_from: str | None = setting(
        None, "A run whose last checkpoint this one branches from.", condition="open_epsilon"
    )
    device: str = setting("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", free=True)
    workers: int | Literal["auto"] = setting(
        "auto", "Processes per run.", above=0, at_most=1024, free=True
    )
    threads: int | Literal["auto"] = setting(
        "auto", "Threads per worker.", above=0, at_most=1024, free=True
    )
    adaptable: list | None = setting(
        None, "Keys that may be fitted to the data; else those that a recipe marks.", free=True
    )
    precision: Literal["fp32", "tf32", "bf16", "fp64"] = setting("fp32", "Of the arithmetic.")
    algo: Choice = _choice("algo", "fedavg")
    client: ClientSettings = field(default_factory=ClientSettings)
    server: ServerSettings = field(default_factory=ServerSettings)
    data: Data = field(default_factory=Data)
    partition: Partition = field(default_factory=Partition)
    model: Choice = _choice("model", "lr")
    eval: EvalSettings = field(default_factory=EvalSettings)
    stop: StopSettings = field(default_factory=StopSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    ntk: NtkSettings = field(default_factory=NtkSettings)
    task: Choice = _choice("task", "auto")
    participation: Choice = _choice("participation", "uniform")
    compress: Choice = _choice("compress", "none")
    attack: Choice = _choice("attack", "none")
    privacy: Choice = _choice("privacy", "none")
    aggregate: Choice = _choice("aggregate", "mean")
    logger: Choice = _choice("logger", "none")

    @property
    def data_seed(self) -> int:
        return self.seed if self.partition.seed is None else self.partition.seed

    @property
    def model_hooks(self) -> "ModelHooks":
        return pkgutil.resolve_name(self.model.traits.hooks)()

    def cohort_of(self, clients: int) -> int:
        return clients if self.cohort == "all" else min(self.cohort, clients)

    @property
    def choices(self) -> list[Choice]:
        values = (getattr(self, own.name) for own in fields(self))
        return [value for value in values if isinstance(value, Choice)]

    @property
    def stages(self) -> list[Choice]:
        """In the order in which an update meets them."""
        return [self.compress, self.attack, self.privacy, self.aggregate]

    @cached_property
    def targets(self) -> list[str]:
        """The user's own code that the results depend on."""
        own = [choice for choice in self.choices if not choice.is_built_in]
        return [choice.target for choice in own if choice is not self.logger]

    @property
    def burn_in_rounds(self) -> int | None:
        """Of an algorithm that has such a phase."""
        has_burn_in = "burn_in_rounds" in self.algo.declaration.settings
        return self.algo.burn_in_rounds if has_burn_in else None
