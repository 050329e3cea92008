"""fedrun --help SETTING: what a key, a group or a choice means."""

import ast
import textwrap
from itertools import takewhile
from pathlib import Path

import fedrun
from fedrun.config import catalog, values
from fedrun.config.compose import Composer
from fedrun.config.setting import Setting, spelled
from fedrun.errors import UsageError, nearest
from fedrun.support import console


def explain(composer: Composer, word: str) -> None:
    key, _, chosen = word.lstrip("+").partition("=")
    settings = dict(values.SCHEMA)
    users: dict[str, dict[str, Setting]] = {}
    for group in values.PART_GROUPS:
        for name, part in composer.declarations(group).items():
            for own, setting in part.settings.items():
                settings.setdefault(f"{group}.{own}", setting)
                users.setdefault(f"{group}.{own}", {})[name] = setting

    inside = [own for own in settings if own.startswith(f"{key}.") and own != f"{key}.name"]
    if key in values.GROUPS and chosen:
        if chosen not in composer.options(key):
            raise UsageError(f"There is no {word}.{nearest(chosen, composer.options(key))}")
        _say(word, _summary(composer, key, chosen))
        for own in inside:
            if chosen in users.get(own, {}):
                _say(own, _described(users[own][chosen], own))
        if recipe := _recipe(key, chosen):
            console.say(f"\nIts file:\n{textwrap.indent(recipe, '    ')}")
    elif key in values.GROUPS or inside:
        for name in composer.options(key) if key in values.GROUPS else ():
            _say(f"{key}={name}", _summary(composer, key, name))
        for own in inside:
            _say(own, _with_users(own, settings[own], users.get(own, {})))
    elif key in settings:
        _say(key, _with_users(key, settings[key], users.get(key, {})))
        console.say("A data set's recipe may choose another default; --cfg job shows it.")
    else:
        raise values.unknown_key(key, settings)


def _say(title: str, text: str) -> None:
    console.say(title)
    for line in text.replace("`", "").splitlines():
        console.say(textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="    "))


def _described(setting: Setting, key: str) -> str:
    text = f"{setting.doc} It takes {setting.allowed}; by default {spelled(setting.default)}."
    if setting.only:
        text += f" Used with {key.partition('.')[0]}.{setting.only}.".replace(".name=", "=")
    return (text + " It may change when a run resumes." * setting.free).strip()


def _with_users(key: str, setting: Setting, users: dict[str, Setting]) -> str:
    """Parts may give one key different meanings and defaults."""
    by_text: dict[str, list[str]] = {}
    for name, own in users.items():
        by_text.setdefault(_described(own, key), []).append(name)
    lines = [
        f"{key.partition('.')[0]}={','.join(names)}: {text}" for text, names in by_text.items()
    ]
    return "\n".join(lines) or _described(setting, key)


def _summary(composer: Composer, group: str, name: str) -> str:
    """The comment at the top of its file, or else the first paragraph on its code."""
    path = catalog.CONFIGS / group / f"{name}.yaml"
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    lines = [line for line in lines if "@package" not in line]
    comment = " ".join(line[2:] for line in takewhile(lambda line: line[:1] == "#", lines))
    part = composer.declarations(group).get(name) if group in values.PART_GROUPS else None
    if comment or not part:
        return comment
    if not part.target:
        return f"Your own code: {group}._target_=module.name." * (name == "custom")
    module, _, attribute = part.target.rpartition(".")
    source = Path(fedrun.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
    if not module.startswith("fedrun.") or not source.exists():
        return "" if module.startswith("fedrun") else f"Your {part.target}."
    tree = ast.parse(source.read_bytes())
    return " ".join((ast.get_docstring(tree) or attribute).partition("\n\n")[0].split())


def _recipe(group: str, name: str) -> str:
    """A file that sets keys outside its group."""
    path = catalog.CONFIGS / group / f"{name}.yaml"
    text = path.read_text(encoding="utf-8").strip() if path.exists() else ""
    return text if "@package _global_" in text else ""
