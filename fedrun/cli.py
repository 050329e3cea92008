"""The command line. Torch is imported only once there is work for it."""

import argparse
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun import __version__
from fedrun.errors import FedrunError, UsageError
from fedrun.support import console, limits, signals

if TYPE_CHECKING:
    from fedrun.config.compose import Composer

_USAGE = """\
fedrun [KEY=VALUE ...]           train; with no arguments, a short offline run
       fedrun -m KEY=A,B ...            sweep over every combination
       fedrun tune KEY=RANGE ...        search each method's settings equally (has a --help)
       fedrun inspect [KEY=VALUE ...]   show the split, the model and the cost; train nothing
       fedrun resume DIR [rounds=N]     continue a run, or the unfinished runs of a sweep
       fedrun report DIR ...            average over seeds, as a table, plot or page (has a --help)
       fedrun predict RUN FILE          a run's predictions for new rows, as CSV (has a --help)
       fedrun evaluate RUN FILE         its scores on labelled rows, with intervals (has a --help)
       fedrun export RUN FOLDER         its model as ONNX or safetensors (has a --help)
       fedrun --help KEY                explain a setting, a group or a choice"""

_EXAMPLES = """\
examples:
  fedrun algo=fedpa data=cifar100
  fedrun -m algo=fedavg,fedpa 'seed=range(3)' name=main
  fedrun report outputs/main --format html > main.html
  fedrun data=table data.path=mine.csv data.label=outcome data.client=site
  fedrun algo=custom algo._target_=mine.Clipped +algo.tau=0.1"""


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:  # The header's α, or a client's name, may not exist in the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
        arguments = sys.argv[1:]
    try:
        with signals.interruptible():
            commands = {"report": _report, "tune": _tune}
            commands |= {"predict": _predict, "evaluate": _evaluate, "export": _export}
            if arguments and arguments[0] in commands:
                return commands[arguments[0]](arguments[1:])
            return _run_with_settings(arguments)
    except FedrunError as error:
        console.warn(f"{error}{_suggest_command(arguments, error)}", "error")
        return error.exit_status
    except KeyboardInterrupt as signal:
        return getattr(signal, "exit_status", 130)
    except BrokenPipeError:  # The reader has gone, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _suggest_command(arguments: list[str], error: FedrunError) -> str:
    if not isinstance(error, UsageError) or not error.remedy or "resume" in arguments:
        return ""
    from fedrun.config.overrides import format_for_shell
    from fedrun.config.values import key_of

    kept = [word for word in arguments if key_of(word) not in error.remedy]
    added = [format_for_shell(key, value) for key, value in error.remedy.items()]
    return f"\nTo go on:\n  {shlex.join(['fedrun', *kept, *added])}"


def _add_config_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-cd", "--config-dir", metavar="DIR", help="a folder of your own YAML files")
    add("-cn", "--config-name", metavar="NAME", help="a primary config of your own, in that folder")


def _run_with_settings(arguments: list[str]) -> int:
    """Handle the commands that share Hydra's flags: training, a sweep, `inspect` and `resume`."""
    from fedrun.config.compose import Composer
    from fedrun.config.values import GROUPS

    parser = argparse.ArgumentParser("fedrun", _USAGE, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    _add_config_flags(parser)
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the settings; train nothing")
    add("-p", "--package", metavar="KEY", help="the part of --cfg to print, such as hydra.launcher")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves
    add("-sc", "--shell-completion", action="store_true", help="install=bash, zsh or fish; eval it")
    add("--version", action="version", version=f"fedrun {__version__}")
    add("-h", "--help", action="store_true", help="show this text")
    options = parser.parse_intermixed_args(arguments)
    composer = Composer(options.config_dir, options.config_name)
    words = options.overrides
    command = words.pop(0) if words[:1] in (["inspect"], ["resume"]) else "train"

    if options.help and words and command == "train":
        from fedrun.commands.explain import explain

        for word in words:
            explain(composer, word)
    elif options.help:
        print(f"{parser.format_help()}\ngroups:")
        for group in GROUPS:
            print(f"  {group:<15}{', '.join(composer.options(group))}")
        print(f"\n{_EXAMPLES}")
    elif options.shell_completion:
        line = os.environ.get("COMP_LINE", "")
        if not re.match(
            r"\S+\s+(evaluate|export|predict|report|resume)\s", line
        ):  # These take folders.
            os.environ["COMP_LINE"] = re.sub(r"^(\S+)\s+(inspect|tune)(?=\s)", r"\1", line)
            from fedrun.config.completion import complete

            complete(composer, " ".join(words), parser.parse_intermixed_args)
    elif options.multirun and command != "train":
        raise UsageError("-m sweeps training runs only. Drop it, and give each setting one value.")
    elif options.cfg:
        from fedrun.commands.show import show, show_sweep

        print_settings = show_sweep if options.multirun else show
        print_settings(composer, words, options.cfg, options.package)
    else:
        return _run_command(command, composer, words, options.multirun)
    return 0


def _run_command(command: str, composer: "Composer", words: list[str], is_sweep: bool) -> int:
    limits.check_platform()
    if command == "resume":
        from fedrun.commands.resume import resume

        if not words:
            raise UsageError("fedrun resume needs the folder of a run or a sweep.")
        return resume(Path(words[0]), words[1:])
    if command == "inspect":
        composed = composer.run(words)  # A bad setting is refused before the slow import.
        from fedrun.commands.inspect import inspect

        inspect(composed)
        return 0
    if is_sweep:
        from fedrun.commands.sweep import sweep

        return sweep(composer, words)[0]
    from fedrun.commands.train import run_composed

    return run_composed(composer, words).exit_status


def _tune(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "fedrun tune",
        description="Search ranges on validation data, and run the winners on fresh seeds.",
        epilog="example: fedrun tune algo=fedavg,fedpa 'client.lr=tag(log,interval(1e-3,1))'",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="interval(A,B) is searched; A,B are rows")
    add("--trials", type=int, default=20, metavar="N", help="trials for each row (20)")
    add("--seeds", type=int, default=3, metavar="N", help="runs of each winner (3)")
    add("--batch", type=int, default=2, metavar="N", help="a row's trials that start together (2)")
    add("--no-pruning", dest="pruning", action="store_false", help="run every trial to its end")
    _add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    limits.check_platform()
    from fedrun.tuning.tuning import TuneCommand, tune

    return tune(TuneCommand(**vars(options)))


def _stored_model_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"fedrun {command}", description=description)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder")
    add("--client", metavar="NAME", help="use that client's own model")
    add("--best", action="store_true", help="use the model of the best validation round")
    return parser


def _export(arguments: list[str]) -> int:
    parser = _stored_model_parser("export", "Save a run's model for use without fedrun.")
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="a new folder to write to")
    form_help = "onnx includes the preparation; only a pretrained model needs no --format"
    add("--format", dest="form", choices=["onnx", "safetensors"], help=form_help)
    options = parser.parse_intermixed_args(arguments)
    from fedrun.exporting.export import export

    lines = export(**vars(options))
    console.fields({"exported": str(options.folder)})
    for line in lines:
        console.say(line)
    return 0


def _evaluate(arguments: list[str]) -> int:
    parser = _stored_model_parser("evaluate", "Score a labelled file, with 95% intervals.")
    add = parser.add_argument
    add(
        "file", type=Path, metavar="FILE", help="a table, arrays or a folder of images, with labels"
    )
    add("settings", nargs="*", metavar="KEY=VALUE", help="how to read it, as data.group=patient")
    add("--by", metavar="COLUMN", help="also score the rows with each of its values")
    sensitivity_help = "for two classes, the sensitivity that the threshold must reach (0.9)"
    add("--sensitivity", type=float, default=0.9, metavar="X", help=sensitivity_help)
    add(
        "--resamples", type=int, default=2000, metavar="N", help="the bootstrap's resamples (2,000)"
    )
    _add_table_flags(parser)
    add("--plot", type=Path, metavar="FILE", help="draw the calibration, as .png, .pdf or .svg")
    options = vars(parser.parse_intermixed_args(arguments))
    from fedrun.commands.evaluate import print_evaluation
    from fedrun.evaluation.evaluate import Request

    looks = {name: options.pop(name) for name in ("form", "percent", "digits", "plot")}
    print_evaluation(Request(**options), **looks)
    return 0


def _predict(arguments: list[str]) -> int:
    parser = _stored_model_parser("predict", "Predict for new rows, as CSV.")
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a table, arrays, an image or a folder of images")
    add("settings", nargs="*", metavar="KEY=VALUE", help="how to read it, as data.decimal=comma")
    add("--output", type=Path, metavar="FILE", help="write here; an .npz file keeps the shapes")
    add("--samples", type=int, metavar="N", help="average N posterior draws, and add their spread")
    options = parser.parse_intermixed_args(arguments)
    from fedrun.commands.predict import predict

    predict(**vars(options))
    return 0


def _add_table_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    forms = ["table", "markdown", "csv", "latex", "html"]
    add("--format", dest="form", default="table", choices=forms, help="html is a whole page")
    add("--percent", action="store_true", help="show shares, such as accuracy, in percent")
    add("--digits", type=int, metavar="N", help="the digits after the decimal point")


def _keys(text: str) -> list[str]:
    keys = [key.strip().removesuffix(".name") for key in text.split(",")]
    return list(dict.fromkeys("method" if key == "label" else key for key in keys))


def _old_and_new(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError("write it as OLD=NEW, such as 'har=UCI HAR'")
    return old, new


def _report(arguments: list[str]) -> int:
    from fedrun.report.options import Options
    from fedrun.report.report import report

    description = "Group the runs that differ only in seed, and average them."
    parser = argparse.ArgumentParser("fedrun report", description=description)
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched for runs, at any depth")
    metric_help = "as accuracy or val/loss; repeat it for more panels, and A,B share one"
    add("--metric", dest="metrics", action="append", default=[], metavar="NAME", help=metric_help)
    add("--last", type=int, default=1, metavar="K", help="average each run's last K rounds (1)")
    add("--target", type=float, metavar="X", help="add the rounds needed to reach this value")
    add("--better", choices=["lower", "higher"], help="which way is better; else the name decides")
    add("--best", action="store_true", help="keep each method's best settings by validation")
    add("--wide", action="store_true", help="a column for each metric, with its winner marked")
    keys: dict[str, Any] = {"type": _keys, "default": [], "metavar": "KEY,..."}
    add("--columns", **keys, help="a row for each method, and a column for these settings' values")
    rename: dict[str, Any] = {"type": _old_and_new, "default": [], "metavar": "OLD=NEW"}
    add("--rename", action="append", **rename, help="another name in LaTeX, plots and the page")
    add("--by", choices=["client"], help="a row for each client, and a column for each method")
    _add_table_flags(parser)
    add("--plot", type=Path, metavar="FILE", help="draw the curves, as .png, .pdf or .svg")
    add("--x", metavar="NAME", help="plot against a tag or a setting, as partition.alpha")
    add("--panels", **keys, help="a panel for each value of these settings")
    add("--paths", action="store_true", help="for least squares, add the paths on loss contours")
    add("--log", action="store_true", help="a logarithmic y axis")
    add("--since", type=int, default=0, metavar="ROUND", help="start the plot at this round")
    report(Options(**vars(parser.parse_intermixed_args(arguments)), arguments=arguments))
    return 0
