"""The built-in tasks. A user's task may subclass them."""

from fedrun.tasks.multiclass import Multiclass
from fedrun.tasks.multilabel import Multilabel
from fedrun.tasks.next_token import NextToken
from fedrun.tasks.regression import Regression

__all__ = ["Multiclass", "Multilabel", "NextToken", "Regression"]
