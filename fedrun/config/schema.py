"""Every setting with its type, default, range and meaning. docs/settings.md is made from this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from inspect import Parameter
from typing import Any, Literal, NamedTuple


class Range(NamedTuple):
    text: str
    holds: Callable[[float], bool]


POSITIVE = Range("above 0", lambda value: value > 0)
NOT_NEGATIVE = Range("0 or more", lambda value: value >= 0)
FRACTION = Range("from 0 to below 1", lambda value: 0 <= value < 1)
FACTOR = Range("above 0, up to 1", lambda value: 0 < value <= 1)


def setting(
    default: Any, doc: str, range: Range | None = None, only: str = "", free: bool = False
) -> Any:
    """`only` lists the group's choices that use it. A `free` one may change when a run resumes."""
    metadata = {"doc": doc, "range": range, "only": only.split(), "free": free}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Pluggable:
    """A group whose `custom` choice calls the user's code with the group's extra keys."""

    _target_: str | None = setting(None, "Your class or function, as `module.name`.", only="custom")
    options: dict[str, Any] = field(default_factory=dict)

    def arguments(self, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
        """For code with these parameters. A setting's default never replaces the code's own."""
        settings = {own.name for own in fields(self)} - {"name"}
        needed = {k for k in settings & set(parameters) if parameters[k].default is Parameter.empty}
        # Settings meant for a built-in choice, such as a recipe's, go only where they are taken.
        given = {k: v for k, v in self.options.items() if k in parameters or k not in settings}
        return {name: getattr(self, name) for name in needed} | given


@dataclass(frozen=True)
class Algo(Pluggable):
    name: str = setting("fedavg", "Set by `algo=`.")
    burn_in_rounds: int = setting(20, "Rounds of FedAvg first.", NOT_NEGATIVE, "fedpa")
    burn_in_epochs: int = setting(
        1, "Epochs that a client discards before it samples.", NOT_NEGATIVE, "fedpa"
    )
    shrinkage: float = setting(0.01, "ρ; 0 only averages iterates.", NOT_NEGATIVE, "fedpa")
    mu: float = setting(0.01, "Weight of the proximal term.", NOT_NEGATIVE, "fedprox")


@dataclass(frozen=True)
class Client:
    lr: float = setting(0.1, "Learning rate in round 1.", POSITIVE)
    momentum: float = setting(0.0, "Starts from zero in every round.", FRACTION)
    weight_decay: float = setting(0.0, "As in `torch.optim.SGD`.", NOT_NEGATIVE)
    epochs: int = setting(5, "Local epochs per round.", POSITIVE)
    steps_per_epoch: int | None = setting(None, "Batches per epoch; else one pass.", POSITIVE)
    batch_size: int | Literal["full"] = setting(20, "`full` takes the whole client.", POSITIVE)
    reduction: Literal["mean", "sum"] = setting("mean", "Of the loss over a batch.")
    clip_norm: float | None = setting(None, "Largest norm of a batch's gradient.", POSITIVE)
    schedule: Literal["constant", "exponential", "cosine"] = setting("constant", "By round.")
    lr_decay: float = setting(0.99, "Factor per round.", FACTOR, "exponential")


@dataclass(frozen=True)
class Server:
    optimizer: Literal["sgd", "adagrad", "adam", "yogi"] = setting("sgd", "Steps on the delta.")
    lr: float = setting(1.0, "Learning rate.", POSITIVE)
    momentum: float = setting(0.0, "β.", FRACTION, "sgd adam yogi")
    beta2: float = setting(0.99, "β₂.", FRACTION, "adam yogi")
    epsilon: float = setting(1e-3, "ε.", POSITIVE, "adagrad adam yogi")
    weighting: Literal["size", "uniform"] = setting("size", "Of the clients in the mean.")


_WITH_IDS = (
    "arrays table text leaf custom femnist fed_cifar100 stackoverflow synthetic_tags least_squares"
)
_UNSPLIT = "digits arrays table text images leaf custom"


@dataclass(frozen=True)
class Data(Pluggable):
    name: str = setting("digits", "Set by `data=`.")
    path: str | None = setting(None, "A local file or folder; replaces a download.", free=True)
    label: str | None = setting(None, "The label column; else `label`.", only="table text")
    client: str | None = setting(None, "The column of client ids.", only="table text")
    text: str | list[str] | None = setting(None, "The text columns; else `text`.", only="text")
    features: str | list[str] | None = setting(None, "Else all other columns.", only="table")
    categorical: str | list[str] | None = setting(
        None, "Columns to one-hot encode although they hold numbers.", only="table"
    )
    decimal: Literal["auto", "point", "comma"] = setting("auto", "Decimal mark.", only="table text")
    task: Literal["auto", "multiclass", "multilabel", "regression"] = setting(
        "auto", "`auto` goes by the labels.", only="arrays table text leaf custom"
    )
    max_words: int = setting(
        10_000, "Most frequent words kept.", POSITIVE, "text stackoverflow synthetic_tags"
    )
    max_tags: int = setting(
        500, "Most frequent tags kept.", POSITIVE, "table text stackoverflow synthetic_tags"
    )
    min_client_size: int = setting(1, "Smaller clients are dropped.", POSITIVE, _WITH_IDS)
    max_client_size: int | None = setting(None, "A client's first rows kept.", POSITIVE, _WITH_IDS)
    test_fraction: float = setting(0.2, "Where no test split is given.", FRACTION, _UNSPLIT)
    val_fraction: float = setting(0.0, "Share of the training data held out.", FRACTION)
    split_by: Literal["auto", "row", "client"] = setting(
        "auto", "What is held out; `auto` is `client` for `text` with ids, else `row`."
    )
    train_size: int | None = setting(None, "A seeded, stratified subset.", POSITIVE)
    augment: bool = setting(True, "Random crops and flips.", only="cifar10 cifar100 fed_cifar100")
    image_size: int | None = setting(None, "Resize to this square.", POSITIVE, "images")
    unit_norm: bool = setting(False, "Flatten, centre, and scale each row to norm 1.")
    binary: bool = setting(False, "Regress on +1 for odd classes and −1 for even ones.")
    clients: int = setting(2, "Clients generated.", POSITIVE, "least_squares synthetic_tags")
    rows: int = setting(1000, "Rows per client.", POSITIVE, "least_squares")
    dimensions: int = setting(2, "Features.", Range("2 or more", lambda n: n >= 2), "least_squares")
    noise: float = setting(10.0, "Deviation of the label noise.", NOT_NEGATIVE, "least_squares")


_DEALT = "auto dirichlet iid pachinko shards"


@dataclass(frozen=True)
class Partition:
    name: Literal["auto", "dirichlet", "iid", "pachinko", "shards", "natural"] = setting(
        "auto", "Set by `partition=`."
    )
    seed: int | None = setting(None, "Seeds the splits and clients; else `seed`.", NOT_NEGATIVE)
    clients: int = setting(10, "Number of clients.", POSITIVE, _DEALT)
    alpha: float = setting(0.5, "Smaller is more skewed.", POSITIVE, "auto dirichlet pachinko")
    convention: Literal["prior", "symmetric", "per_class"] = setting(
        "prior", "What `alpha` means.", only="auto dirichlet"
    )
    fine_alpha: float = setting(10.0, "Within a coarse label.", POSITIVE, "pachinko")
    shards: int = setting(2, "Shards per client.", POSITIVE, "shards")


@dataclass(frozen=True)
class Model(Pluggable):
    name: Literal[
        "lr", "mlp", "cnn", "resnet18", "resnet18_tff", "resnet56", "two_layer", "custom"
    ] = setting("lr", "Set by `model=`.")
    bias: bool = setting(True, "Whether there is a bias.", only="lr")
    width: int = setting(200, "Neurons per hidden layer.", POSITIVE, "mlp two_layer")
    scale: float = setting(1.0, "σ of the initial weights.", POSITIVE, "two_layer")
    norm: Literal["auto", "group", "batch"] = setting(
        "auto",
        "`auto` is `batch` for `resnet56`, else `group`.",
        only="resnet18 resnet18_tff resnet56",
    )


@dataclass(frozen=True)
class Eval:
    every: int = setting(1, "Rounds between evaluations; the last has one.", POSITIVE, free=True)
    train: bool = setting(False, "Add `train/global_loss`.", free=True)
    max_examples: int | None = setting(None, "One fixed subset of each split.", POSITIVE)
    final: bool = setting(False, "End with the whole splits, as `final/...`.", free=True)


@dataclass(frozen=True)
class Checkpoint:
    every: int | Literal["auto"] = setting(
        "auto", "Rounds; `auto` goes by time.", POSITIVE, free=True
    )


@dataclass(frozen=True)
class Engine:
    batch_clients: int | Literal["auto"] = setting(
        "auto", "Most clients trained as one model; 1 is one at a time.", POSITIVE, free=True
    )
    subspace: bool = setting(True, "Train `lr` in the span of a client's rows.", free=True)


@dataclass(frozen=True)
class Ntk:
    enabled: bool = setting(False, "Log the FL-NTK quantities.")


@dataclass(frozen=True)
class Settings:
    seed: int = setting(0, "Seeds weights, cohorts, batches and noise.", NOT_NEGATIVE)
    rounds: int = setting(100, "0 evaluates the initial model.", NOT_NEGATIVE, free=True)
    cohort: int | Literal["all"] = setting(10, "Clients per round.", POSITIVE)
    name: str | None = setting(None, "Folder under `outputs/`.", free=True)
    start_from: str | None = setting(None, "A run whose last checkpoint this one branches from.")
    device: str = setting("auto", "`auto`, `cpu`, `cuda` or `cuda:N`.", free=True)
    workers: int | Literal["auto"] = setting("auto", "Processes per run.", POSITIVE, free=True)
    threads: int | Literal["auto"] = setting("auto", "Threads per worker.", POSITIVE, free=True)
    precision: Literal["fp32", "tf32", "bf16", "fp64"] = setting("fp32", "Of the arithmetic.")
    algo: Algo = field(default_factory=Algo)
    client: Client = field(default_factory=Client)
    server: Server = field(default_factory=Server)
    data: Data = field(default_factory=Data)
    partition: Partition = field(default_factory=Partition)
    model: Model = field(default_factory=Model)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    engine: Engine = field(default_factory=Engine)
    ntk: Ntk = field(default_factory=Ntk)

    @property
    def data_seed(self) -> int:
        return self.seed if self.partition.seed is None else self.partition.seed

    @property
    def targets(self) -> list[str]:
        """The user's own code that this run calls."""
        groups = (self.algo, self.data, self.model)
        return [group._target_ for group in groups if group.name == "custom" and group._target_]
