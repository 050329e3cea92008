"""The fitted steps and the facts about a run's data, which preparation.json stores."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any, Self, TypeVar

from fedrun.contracts.tokens import TokenSpec
from fedrun.data.augment import ImageInput
from fedrun.data.examples import DataFacts, Examples, FileFormat, Source
from fedrun.data.prepare.chat import ChatTokens
from fedrun.data.prepare.scaling import FeatureScaling, TargetScaling
from fedrun.data.prepare.step import Step
from fedrun.data.prepare.table import TableScaling
from fedrun.data.prepare.targets import BinaryTargets
from fedrun.data.prepare.token_ids import TokenIds
from fedrun.data.prepare.tokenizers import Tokenizer, restore_tokenizer
from fedrun.data.prepare.unit_norm import UnitNorm
from fedrun.data.prepare.words import BagOfWords, HashedWords, WordShares

StepType = TypeVar("StepType", bound=Step)
# These fields are the same in preparation.json as in memory.
_PLAIN_KEYS = ("task", "labels", "positive", "clients", "outputs", "pretrained_settings", "trunk")


@dataclass(frozen=True)
class Preparation(DataFacts):
    """Everything that is needed to read new rows and to transform them as in training."""

    task: str
    labels: list[Any] | None  # the value of each output; None for regression
    steps: tuple[Step, ...] = ()  # fitted, in the order in which they are applied
    clients: list[str] | None = None  # their names; None if a partition made the clients
    stored_shape: tuple[int, ...] = ()  # of one example after the steps
    input_shape: tuple[int, ...] = ()  # of one example as the model receives it
    trunk: dict[str, list[float]] | None = None  # the mean and std of a pretrained head's inputs

    @classmethod
    def of_source(cls, source: Source) -> Self:
        facts = {fact.name: getattr(source, fact.name) for fact in fields(DataFacts)}
        labels = source.written_labels or source.labels
        return cls(source.task, labels, tuple(source.applied_steps), **facts)

    def find(self, kind: type[StepType]) -> StepType | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def transform(self, rows: Examples) -> Examples:
        """Apply the steps to rows as they were read. Rows to predict have None as their targets."""
        for step in self.steps:
            if rows.y is not None or not step.changes_targets:
                rows = step.transform(rows)
        return rows

    @property
    def tokenizer(self) -> Tokenizer | None:
        step = self.find(TokenIds)
        return step.tokenizer if step else None

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The arguments that a model's constructor gets if it has them."""
        return {
            "input_shape": self.input_shape,
            "outputs": self.outputs,
            "token_spec": self.tokens,
            "is_multilabel": self.task == "multilabel",
            "is_chat": bool(self.response_length),
        }

    @property
    def response_length(self) -> int:
        """The most tokens to generate for a conversation, or 0 if the rows are no conversations."""
        step = self.find(ChatTokens)
        return step.length if step else 0

    @property
    def reads_texts(self) -> bool:
        return bool(self.find(WordShares) or self.find(TokenIds))

    @property
    def pretrained(self) -> str:
        """The pretrained model's source with its revision, or "" for any other model."""
        return self.pretrained_settings.get("source", "")

    def stored(self) -> dict[str, Any]:
        optional = vars(self.file_format) | {
            "positive": self.positive,
            "clients": self.clients,
            "images": asdict(self.images) if self.images else None,
            "tokens": asdict(self.tokens) if self.tokens else None,
            "pretrained": self.pretrained or None,
            "pretrained_settings": self.pretrained_settings or None,
            "trunk": self.trunk,
        }
        stored: dict[str, Any] = {"task": self.task, "labels": self.labels}
        stored |= {key: value for key, value in optional.items() if value is not None}
        for step in self.steps:
            stored |= step.stored()
        shapes = {"stored_shape": self.stored_shape, "input_shape": self.input_shape}
        return stored | shapes | {"outputs": self.outputs}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Self:
        images = ImageInput(**stored["images"]) if "images" in stored else None
        file_format = {entry.name: stored.get(entry.name) for entry in fields(FileFormat)}
        return cls(
            steps=tuple(_restore_steps(stored, images)),
            file_format=FileFormat(**file_format),
            images=images,
            tokens=TokenSpec(**stored["tokens"]) if "tokens" in stored else None,
            stored_shape=tuple(stored["stored_shape"]),
            input_shape=tuple(stored["input_shape"]),
            **{key: stored[key] for key in _PLAIN_KEYS if key in stored},
        )


def _restore_steps(stored: dict[str, Any], images: ImageInput | None) -> Iterator[Step]:
    """Rebuild the steps in their original order, except `FrequentTags`, which is not stored."""
    if "features" in stored:
        yield TableScaling.restore(stored)
    if "vocabulary" in stored:
        vocabulary, lower_case = stored["vocabulary"], stored["lower_case"]
        yield BagOfWords(stored["token_pattern"], vocabulary=vocabulary, lower_case=lower_case)
    if "word_buckets" in stored:
        yield HashedWords(stored["token_pattern"], stored["word_buckets"])
    if "tokenizer" in stored:
        [length], per_position = stored["stored_shape"], stored["tokens"]["per_position"]
        step = ChatTokens if stored.get("is_chat") else TokenIds
        yield step(restore_tokenizer(stored["tokenizer"]), length, per_position)
    if "unit_norm_centre" in stored:
        yield UnitNorm(images, centre=stored["unit_norm_centre"])
    if "positive" in stored and stored["task"] == "regression":
        yield BinaryTargets(stored["positive"])
    if "target_scale" in stored:
        yield TargetScaling(**stored["target_scale"])
    if "feature_scale" in stored:
        yield FeatureScaling(**stored["feature_scale"])
