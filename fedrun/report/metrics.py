"""Find the tags that a report shows, from the names that the user has typed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedrun.errors import UsageError, did_you_mean
from fedrun.report.groups import Group
from fedrun.support.tags import (
    HEADLINES,
    full_metric_name,
    is_personal,
    last_part,
    personal_tag,
    unseen_tag,
)


@dataclass(frozen=True)
class Metric:
    """One score of a report. A test score may be the global model's or the personal models'."""

    tags: tuple[str, ...]  # A group is scored by the first of these that it has logged.

    @property
    def global_first(self) -> list[str]:
        return sorted(self.tags, key=is_personal)

    @property
    def name(self) -> str:
        return self.global_first[0]

    def tag_of(self, group: Group) -> str:
        return next(filter(group.has_logged, self.tags), self.name)


def names_to_read(names: Sequence[str]) -> set[str]:
    """Return the last parts of all tags that a report with these names may need."""
    names = [*names, *HEADLINES, "accuracy", "round", "w1", "w2"]
    return {*map(last_part, names), *map(full_metric_name, names)}


def find_tag(name: str, logged: Collection[str]) -> str:
    """Return the tag that a name stands for. A short name, such as loss, prefers the test split."""
    if "/" in name or name in logged:
        candidates = [name] if {name, personal_tag(name)} & {*logged} else []
    else:
        for spelling in (name, full_metric_name(name)):
            if {f"test/{spelling}", f"personal/{spelling}"} & {*logged}:
                return f"test/{spelling}"
        endings = name, full_metric_name(name)
        candidates = sorted(tag for tag in logged if last_part(tag) in endings)
    if len(candidates) > 1:
        raise UsageError(f"{name} could be {' or '.join(candidates[:10])}. Name the whole tag.")
    if logged and not candidates:
        tags = sorted({*logged} - {"round"})
        hint = did_you_mean(name, tags if "/" in name else map(last_part, tags))
        raise UsageError(f"No run has logged {name}.{hint} The tags: {', '.join(tags)}.")
    return candidates[0] if candidates else name


def typed_metrics(typed: Sequence[str], logged: Collection[str]) -> list[list[Metric]]:
    """Return the metrics of each panel. `typed` has a text for each, with commas between names."""
    panels = [[name.strip() for name in text.split(",")] for text in typed]
    all_names = {name for panel in panels for name in panel}

    def metric(name: str) -> Metric:
        tag = find_tag(name, logged)
        if personal_tag(tag) in all_names:  # The personal score has a place of its own.
            return Metric((tag,))
        return _with_personal_form(tag, logged, is_personal_first=tag not in all_names)

    return [list(dict.fromkeys(map(metric, panel))) for panel in panels]


def default_metrics(logged: Collection[str], further: Sequence[str]) -> list[list[Metric]]:
    """Return a panel for the most telling tag, and for each logged one of the `further` tags."""

    def is_logged(tag: str) -> bool:
        return tag in logged or personal_tag(tag) in logged

    headline = next(filter(is_logged, reversed(HEADLINES)), "test/loss")
    unseen = [unseen_tag(tag) for tag in reversed(HEADLINES) if tag.startswith("test/")]
    tags = [*[*filter(is_logged, unseen)][:1], headline, *filter(is_logged, further)]
    return [[_with_personal_form(tag, logged, True)] for tag in dict.fromkeys(tags)]


def _with_personal_form(tag: str, logged: Collection[str], is_personal_first: bool) -> Metric:
    forms = [personal_tag(tag), tag] if is_personal_first else [tag, personal_tag(tag)]
    return Metric(tuple(form for form in dict.fromkeys(forms) if form in logged) or (tag,))
