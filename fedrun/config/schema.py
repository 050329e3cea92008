"""The settings that every run has. A part's settings are in its YAML file; see `catalog`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from fedrun.config import catalog
from fedrun.config.setting import OPEN_EPSILON, Setting
from fedrun.config.traits import Traits

if TYPE_CHECKING:
    from fedrun.contracts.model import ModelHooks

IntOrAuto = int | Literal["auto"]
MAX_DRAWS = 10_000
MAX_KERNEL_ROWS = 2000


def setting(default: Any, doc: str, **rules: Any) -> Any:
    return field(default=default, metadata={"doc": doc, **rules})


@dataclass(frozen=True)
class Choice:
    """The part that is chosen in a group, with its settings as attributes."""

    config_group: str  # such as "algo"
    name: str
    _target_: str | None = None  # the user's code; a built-in part's is in the catalog
    options: dict[str, Any] = field(default_factory=dict)  # its settings, and others that are set
    _traits_: dict[str, Any] = field(default_factory=dict, repr=False)  # from the user's YAML file

    @property
    def is_built_in(self) -> bool:
        return self.name != "custom"

    @property
    def declaration(self) -> catalog.Declaration:
        return catalog.built_in(self.config_group)[self.name]

    @property
    def known_settings(self) -> dict[str, Setting]:
        """The accepted settings. Built-in parts accept each other's, so a sweep can mix them."""
        siblings = catalog.settings_of(self.config_group) if self.is_built_in else {}
        return siblings | self.declaration.settings

    @property
    def traits(self) -> Traits:
        return Traits(**self.declaration.traits | self._traits_)

    @property
    def target(self) -> str:
        return str(self.declaration.target if self.is_built_in else self._target_)

    @property
    def title(self) -> str:
        return self.name if self.is_built_in else self.target

    def with_options(self, **options: Any) -> Self:
        """Return a copy with these options, which are not checked."""
        return replace(self, options=self.options | options)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):  # Pickle asks for such names before there are any fields.
            raise AttributeError(key)
        if key in self.options:
            return self.options[key]
        for declared in (self.declaration.settings, catalog.settings_of(self.config_group)):
            if key in declared:
                return declared[key].default
        raise AttributeError(f"There is no setting {self.config_group}.{key}.")


def _choice(group: str, name: str, **rules: Any) -> Any:
    return field(default_factory=lambda: Choice(group, name), metadata=rules)


@dataclass(frozen=True)
class ClientSettings:
    optimizer: Literal["sgd", "adamw"] = setting("sgd", "The optimiser, reset in every round.")
    lr: float = setting(0.1, "The clients' learning rate in round 1.", above=0)
    momentum: float = setting(0.0, "SGD's momentum.", at_least=0, below=1, only="optimizer=sgd")
    nesterov: bool = setting(False, "Use Nesterov's form of momentum.", only="optimizer=sgd")
    weight_decay: float = setting(0.0, "Weight decay, as in PyTorch's SGD or AdamW.", at_least=0)
    epochs: int = setting(5, "Local epochs in each round.", above=0, at_most=10**6)
    steps_per_epoch: int | None = setting(
        None, "Batches in an epoch; `null` is one pass over the data.", above=0, at_most=10**6
    )
    batch_size: int | Literal["full"] = setting(20, "Batch size; `full` is all examples.", above=0)
    reduction: Literal["mean", "sum"] = setting("mean", "How a batch's losses are combined.")
    class_weight: Literal["none", "balanced"] = setting(
        "none", "`balanced` gives each of a client's classes the same weight in training."
    )
    clip_norm: float | None = setting(None, "Clip each batch's gradient to this norm.", above=0)
    label_smoothing: float = setting(
        0.0, "As in PyTorch's `cross_entropy`; in training only.", at_least=0, below=1
    )
    schedule: Literal["constant", "exponential", "cosine", "step"] = setting(
        "constant", "How `lr` decays."
    )
    lr_decay: float | None = setting(
        None,
        "Factor on `lr` after each round or milestone; `null` is 0.99, or 0.1 for `step`.",
        above=0,
        at_most=1,
        only="schedule=exponential,step",
    )
    milestones: list | None = setting(
        None, "The rounds after which `lr` decays, such as `[100,150]`.", only="schedule=step"
    )
    warmup_rounds: int = setting(0, "Rounds over which `lr` rises to its full value.", at_least=0)

    def with_constant_lr(self) -> Self:
        return replace(self, schedule="constant", warmup_rounds=0)


@dataclass(frozen=True)
class ServerSettings:
    """How the server averages the clients' updates and steps on the result."""

    optimizer: Literal["sgd", "adagrad", "adam", "yogi"] = setting(
        "sgd", "The server's optimiser, which takes the mean update as its gradient."
    )
    lr: float = setting(1.0, "The server's learning rate.", above=0)
    momentum: float = setting(
        0.0, "The server's momentum β.", at_least=0, below=1, only="optimizer=sgd,adam,yogi"
    )
    nesterov: bool = setting(False, "Use Nesterov's form of momentum.", only="optimizer=sgd")
    beta2: float = setting(
        0.99, "The second moment's decay β₂.", at_least=0, below=1, only="optimizer=adam,yogi"
    )
    epsilon: float = setting(
        1e-3, "The ε in the step's denominator.", above=0, only="optimizer=adagrad,adam,yogi"
    )
    bias_correction: bool = setting(False, "Correct bias as in Keras.", only="optimizer=adam,yogi")
    weighting: Literal["size", "uniform"] = setting("size", "How the mean weights the clients.")


@dataclass(frozen=True)
class Data(Choice):
    config_group: str = "data"
    name: str = "digits"
    path: str | None = setting(
        None, "A local file or folder, used in place of a download.", group_wide=True, free=True
    )
    val_fraction: float = setting(
        0.0, "Share of the training data for validation.", group_wide=True, at_least=0, below=1
    )
    split_by: Literal["auto", "row", "client", "group"] = setting(
        "auto", "What is held out; `auto` goes by `data.time` and `data.group`.", group_wide=True
    )
    train_size: int | None = setting(
        None, "Train on a stratified subset of this many rows.", group_wide=True, above=0
    )
    unit_norm: bool = setting(
        False, "Flatten, centre and scale each row to norm 1.", group_wide=True, condition=False
    )
    binary: bool = setting(False, "Regress on +1 (odd classes) and −1 (even).", group_wide=True)
    scale_targets: bool | Literal["auto"] = setting(
        "auto", "Standardise regression targets; `auto` if far from order 1.", condition=False
    )
    protect: bool | Literal["auto"] = setting(
        "auto", "Prepare the data without learning from clients' rows; `auto` under privacy."
    )
    public_fraction: float = setting(
        0.0, "Share of the clients that are public and only prepare the data.", at_least=0, below=1
    )
    server_fraction: float = setting(
        0.0, "Share of the training rows that go to the server.", at_least=0, below=1
    )


@dataclass(frozen=True)
class Partition(Choice):
    config_group: str = "partition"
    name: str = "auto"
    seed: int | None = setting(None, "Seed of splits and clients; `null` uses `seed`.", at_least=0)
    clients: int = setting(
        10,
        "Number of clients.",
        above=0,
        only="name=auto,dirichlet,iid,pachinko,shards,classes,quantity,custom",
    )
    alpha: float = setting(
        0.5,
        "Dirichlet α; smaller is more skewed.",
        above=0,
        only="name=auto,dirichlet,pachinko,quantity,custom",
    )


@dataclass(frozen=True)
class EvalSettings:
    every: int = setting(1, "Evaluate every N rounds, and after the last.", above=0, free=True)
    train: bool = setting(False, "Log the global model's `train/global_loss` too.", free=True)
    max_examples: int | None = setting(
        None, "Evaluate on a fixed subset of this size from each split.", above=0, condition=True
    )
    final: bool = setting(False, "At the end, evaluate whole splits as `final/...`.", free=True)
    clients: bool | Literal["auto"] = setting(
        "auto",
        "Evaluate each client; `auto` does so for personal models and up to 50 natural clients.",
        free=True,
    )
    finetune_epochs: int = setting(
        0, "Epochs of fine-tuning before a client is evaluated.", at_least=0, at_most=10**6
    )
    samples: int = setting(
        0, "Draws from the posterior, for `posterior/...`.", at_least=0, at_most=MAX_DRAWS
    )


@dataclass(frozen=True)
class StopSettings:
    patience: int | None = setting(None, "Stop after this many rounds without progress.", above=0)
    target: float | None = setting(None, "Stop when the metric reaches this value.")
    metric: str | None = setting(
        None, "The tag to stop by. A short name, or `null` for the task's, is on validation data."
    )
    bars: list | None = setting(
        None, "Stop at a round of `[[round,value],...]` if the metric is worse."
    )


@dataclass(frozen=True)
class CheckpointSettings:
    every: IntOrAuto = setting(
        "auto", "Rounds between checkpoints; `auto` saves by elapsed time.", above=0, free=True
    )


@dataclass(frozen=True)
class EngineSettings:
    """Choices that change a run's speed, and its results only by rounding."""

    batch_clients: IntOrAuto = setting("auto", "Most clients trained at once.", above=0, free=True)
    subspace: bool = setting(True, "Train `model=lr` faster, in a client's row space.", free=True)
    trace: bool = setting(True, "Trace your model, to find a faster path for it.", free=True)
    compile: bool | Literal["auto"] = setting(
        "auto", "Run a small network as compiled code; `auto` spares tiny rounds.", free=True
    )
    jobs: IntOrAuto = setting(
        "auto", "A sweep's jobs that run at once.", above=0, at_most=1024, free=True
    )
    loaders: IntOrAuto = setting(
        "auto", "Processes per worker that read a `Dataset`.", at_least=0, at_most=256, free=True
    )


@dataclass(frozen=True)
class NtkSettings:
    enabled: bool = setting(False, "Log the quantities of FL-NTK's analysis.")
    kernel: Literal["auto", "empirical"] = setting(
        "auto", "`empirical` is for any model; `auto` is the theorem's, unless `examples` is set."
    )
    examples: int | None = setting(
        None,
        "Training rows of the empirical kernel; `null` takes up to 500 outputs in all.",
        above=0,
        at_most=MAX_KERNEL_ROWS,
    )

    @property
    def follows_theorem(self) -> bool:
        return self.enabled and self.kernel == "auto"


@dataclass(frozen=True)
class Settings:
    """All settings of a run. The key `client.lr` is `settings.client.lr`."""

    seed: int = setting(0, "Seed of the weights, cohorts, batches and noise.", at_least=0)
    rounds: int = setting(
        100, "Rounds to train; 0 only evaluates.", at_least=0, free=True, condition=OPEN_EPSILON
    )
    cohort: int | Literal["all"] = setting(
        10, "Clients in each round.", above=0, condition=OPEN_EPSILON
    )
    name: str | None = setting(None, "The run's folder under `outputs/`.", free=True)
    label: str | None = setting(None, "The method's name in tables and legends.", free=True)
    start_from: str | None = setting(
        None, "A run whose last checkpoint this run starts from.", condition=OPEN_EPSILON
    )
    device: str = setting("auto", "Where to train: `auto`, `cpu`, `cuda` or `cuda:N`.", free=True)
    workers: IntOrAuto = setting("auto", "Processes per run.", above=0, at_most=1024, free=True)
    threads: IntOrAuto = setting("auto", "Threads per worker.", above=0, at_most=1024, free=True)
    adaptable: list | None = setting(
        None, "Keys that may be fitted to the data; `null` leaves it to the recipe.", free=True
    )
    precision: Literal["fp32", "tf32", "bf16", "fp64"] = setting("fp32", "Floating-point format.")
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
    # Each aggregator gets its best settings, and its options are tuned with them.
    aggregate: Choice = _choice("aggregate", "mean", condition=True)
    logger: Choice = _choice("logger", "none")

    @property
    def data_seed(self) -> int:
        return self.seed if self.partition.seed is None else self.partition.seed

    @property
    def model_hooks(self) -> "ModelHooks":
        return self.model.traits.load_hooks()

    def cohort_size(self, clients: int) -> int:
        return clients if self.cohort == "all" else min(self.cohort, clients)

    @property
    def choices(self) -> list[Choice]:
        return [value for value in vars(self).values() if isinstance(value, Choice)]

    @property
    def stages(self) -> list[Choice]:
        return [self.compress, self.attack, self.privacy, self.aggregate]

    @cached_property
    def targets(self) -> list[str]:
        """The user's code that the results depend on, each as `module.name`."""
        custom = [choice for choice in self.choices if not choice.is_built_in]
        targets = [choice.target for choice in custom if choice is not self.logger]
        if "hooks" in self.model._traits_:
            targets.append(self.model.traits.hooks)
        if isinstance(self.task.metrics, str) and "." in self.task.metrics:
            targets.append(self.task.metrics)
        return targets

    @cached_property
    def runs_foreign_code(self) -> bool:
        """Whether some code may draw from the global generators. fedrun's own never does."""
        return bool(self.targets) or self.model.traits.is_from_library

    @property
    def burn_in_rounds(self) -> int | None:
        is_declared = "burn_in_rounds" in self.algo.declaration.settings
        has_burn_in = is_declared or self.algo.traits.fedavg_rounds == "burn_in"
        return self.algo.options.get("burn_in_rounds") if has_burn_in else None
