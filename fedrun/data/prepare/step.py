"""The base class of the preparation's steps."""

from typing import Any, ClassVar

from fedrun.data.examples import Examples


class Step:
    """One transformation of examples, as a transformer is in scikit-learn.

    A subclass is a dataclass whose fields are its options and the state that `fit` sets.
    `Preparation.restore` builds it again from the values that `stored` returned.
    """

    changes_targets: ClassVar[bool] = False  # Such a step is skipped for rows to predict.

    def fit(self, rows: Examples) -> None:
        """Learn the step's state from the public rows, or else from the training rows."""

    def transform(self, rows: Examples) -> Examples:
        raise NotImplementedError

    def stored(self) -> dict[str, Any]:
        return {}

    def changed_facts(self) -> dict[str, Any]:
        """Return new values for those fields of `Preparation` that the fitted step changes."""
        return {}

    def warn_about(self, transformed: Examples, was_fitted_on: bool) -> None:
        """Warn if the step has lost much of a split's content."""
