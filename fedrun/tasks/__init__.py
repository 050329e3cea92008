"""The built-in tasks. A user's task may subclass them."""

from fedrun.tasks.multiclass import Multiclass
from fedrun.tasks.multilabel import Multilabel
from fedrun.tasks.next_token import NextToken
from fedrun.tasks.regression import Regression
from fedrun.tasks.segmentation import Segmentation
from fedrun.tasks.survival import Survival

__all__ = ["Multiclass", "Multilabel", "NextToken", "Regression", "Segmentation", "Survival"]
