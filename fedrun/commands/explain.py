"""fedrun --help SETTING: explain a setting, a group or one of its options."""

import ast
import textwrap
from itertools import takewhile
from pathlib import Path

import fedrun
from fedrun.config import catalog, values
from fedrun.config.compose import Composer
from fedrun.config.setting import Setting, format_value
from fedrun.errors import UsageError, did_you_mean
from fedrun.support import console


def explain(composer: Composer, word: str) -> None:
    """Print the meaning of a word such as `client.lr`, `algo` or `algo=fedpa`."""
    key, _, chosen = word.lstrip("+").partition("=")
    # Each key has a declaration for each part that has it, or one under "" from the schema.
    declarations = {name: {"": setting} for name, setting in values.SCHEMA.items()}
    for group in values.PART_GROUPS:
        for option, part in composer.declarations(group).items():
            for name, setting in part.settings.items():
                declarations.setdefault(f"{group}.{name}", {})[option] = setting

    members = [name for name in declarations if name.startswith(f"{key}.")]
    options = composer.options(key) if key in values.GROUPS else []
    if options and chosen:
        if chosen not in options:
            raise UsageError(f"There is no {word}.{did_you_mean(chosen, options)}")
        _print_entry(word, _summary(composer, key, chosen))
        for name in members:
            if chosen in declarations[name]:
                _print_entry(name, _describe(name, declarations[name][chosen]))
        text = _built_in_text(composer, key, chosen)
        if "@package _global_" in text:  # The file also sets keys outside its group.
            console.say(f"\nIts file:\n{textwrap.indent(text, '    ')}")
    elif options or members:
        for option in options:
            _print_entry(f"{key}={option}", _summary(composer, key, option))
        for name in members:
            if name != f"{key}.name":
                _print_entry(name, _describe_by_part(name, declarations[name]))
    elif key in declarations:
        _print_entry(key, _describe_by_part(key, declarations[key]))
        console.say("A data set's recipe may choose another default; --cfg job shows it.")
    else:
        raise values.unknown_key(key, declarations)


def _print_entry(title: str, text: str) -> None:
    console.say(title)
    for line in text.replace("`", "").splitlines():
        console.say(textwrap.indent(textwrap.fill(line, 96, break_on_hyphens=False), "    "))


def _describe(key: str, setting: Setting) -> str:
    text = f"{setting.doc} It takes {setting.allowed}; by default {format_value(setting.default)}."
    if setting.only:
        text += f" Used with {key.partition('.')[0]}.{setting.only}.".replace(".name=", "=")
    if setting.free:
        text += " It may change when a run resumes."
    return text.strip()


def _describe_by_part(key: str, by_part: dict[str, Setting]) -> str:
    if list(by_part) == [""]:
        return _describe(key, by_part[""])
    by_text: dict[str, list[str]] = {}
    for name, setting in by_part.items():
        if name:
            by_text.setdefault(_describe(key, setting), []).append(name)
    group = key.partition(".")[0]
    return "\n".join(f"{group}={','.join(names)}: {text}" for text, names in by_text.items())


def _summary(composer: Composer, group: str, name: str) -> str:
    """Return the first comment in the option's file, or else the start of its code's docstring."""
    lines = _built_in_text(composer, group, name).splitlines()
    comments = takewhile(lambda line: line.startswith("#"), lines)
    comment = " ".join(line[2:] for line in comments if "@package" not in line)
    part = composer.declarations(group).get(name) if group in values.PART_GROUPS else None
    if comment or not part:
        return comment
    if not part.target:
        return f"Your own code: {group}._target_=module.name." if name == "custom" else ""
    # The source is parsed and not imported, so that --help does not wait for torch.
    module, _, attribute = part.target.rpartition(".")
    source = Path(fedrun.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py")
    if not module.startswith("fedrun.") or not source.exists():
        return "" if module.startswith("fedrun") else f"Your {part.target}."
    docstring = ast.get_docstring(ast.parse(source.read_bytes())) or attribute
    return " ".join(docstring.partition("\n\n")[0].split())


def _built_in_text(composer: Composer, group: str, name: str) -> str:
    file = f"{group}/{name}.yaml"
    if file in composer.user.replaced or not (catalog.CONFIGS / file).exists():
        return ""
    return (catalog.CONFIGS / file).read_text(encoding="utf-8").strip()
