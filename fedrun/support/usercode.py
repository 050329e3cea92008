"""Importing the user's classes and functions, and recording their source."""

import ast
import hashlib
import importlib
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.errors import UsageError, did_you_mean
from fedrun.support import seeds

if TYPE_CHECKING:
    from fedrun.config.schema import Settings

PACKAGE = " (package)"  # ends the name of a package that is recorded as a digest
_FEDRUN = Path(__file__).parents[1]
_MAX_PARSED_FILES = 100  # A package with more files is recorded as a digest.
_loaded_sources: dict[str, dict[Path, bytes]] = {}  # by target module, as it was last loaded
_imported: set[str] = set()  # the user's modules that only fedrun has imported


def sources(target: str) -> dict[str, str]:
    if target.startswith("__main__."):
        try:
            return {target: inspect.getsource(load(target, "_target_"))}
        except (OSError, TypeError):  # typed at a prompt, so there is no source
            return {}
    modules, packages = _find_files(target)
    texts = {name: path.read_text(errors="replace") for name, path in modules.items()}
    return texts | {name + PACKAGE: _digest(folder) for name, folder in packages.items()}


def load(target: str, key: str) -> Callable[..., Any]:
    """Import `module.name`, looking in the current folder first."""
    _prepare_import(target)
    if str(Path.cwd()) not in sys.path[:1]:
        sys.path.insert(0, str(Path.cwd()))
    importlib.invalidate_caches()
    module_name, _, name = target.rpartition(".")
    if not all(part.isidentifier() for part in [*module_name.split("."), name]):
        raise UsageError(f"{key}={target} must be module.name, such as mine.Tiny for mine.py.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The user's module was found, and one of its own imports failed.
        raise UsageError(
            f"{key}={target}: there is no module {module_name} in {Path.cwd()} or among the "
            "installed packages. Run fedrun from the folder that holds it."
        ) from None
    if not callable(getattr(module, name, None)):
        hint = did_you_mean(name, dir(module))
        raise UsageError(f"{key}={target}: {module_name} has no class or function {name}.{hint}")
    return getattr(module, name)


def seed_user_code(settings: "Settings", purpose: str, round: int = 0, client: int = 0) -> None:
    """Seed the global generators if a user's or a library's code may draw from them."""
    if settings.runs_foreign_code:
        seeds.seed_globally(settings.seed, purpose, round, client)


def where_it_failed(error: BaseException) -> str:
    """Return an error's text, after the last line of the user's code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [frame for frame in frames if not Path(frame.filename).is_relative_to(_FEDRUN)]
    by_user = [frame for frame in foreign if not _is_installed(Path(frame.filename))]
    place = f" in {by_user[-1].filename}, line {by_user[-1].lineno}" if by_user else ""
    return f"fails{place}: {type(error).__name__}: {error}"


def forget() -> None:
    """Have the next run import the user's modules anew, so that their state does not carry over."""
    while _imported:
        sys.modules.pop(_imported.pop(), None)


def _prepare_import(target: str) -> None:
    """Drop modules that changed since an earlier run in this process, so new code really runs."""
    files, module = _find_files(target)[0], target.rpartition(".")[0]
    current = {path: path.read_bytes() for path in files.values()}
    if _loaded_sources.setdefault(module, current) != current:
        _loaded_sources[module] = current
        for name, path in files.items():
            sys.modules.pop(name, None)
            # Python would trust the compiled file after a same-sized edit within one second.
            for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                compiled.unlink(missing_ok=True)
    _imported.update(files.keys() - sys.modules.keys())


def _find_files(target: str) -> tuple[dict[str, Path], dict[str, Path]]:
    """Find the user's modules that the target imports, and the folders of large packages."""
    modules: dict[str, Path] = {}
    packages: dict[str, Path | None] = {}
    waiting = [target]
    seen = set()
    while waiting:
        name = waiting.pop()
        if name in seen or not name:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        if top not in packages:
            packages[top] = _large_package(top, is_target=target.startswith(f"{top}."))
        waiting.append(name.rpartition(".")[0])
        if not packages[top] and (path := _user_file(name)):
            modules[name] = path
            waiting += _imported_names(name, path)
    large = {name: folder for name, folder in sorted(packages.items()) if folder}
    return dict(sorted(modules.items())), large


def _large_package(name: str, is_target: bool) -> Path | None:
    """Return the folder of a large package outside site-packages, such as an editable install.

    The target's package in the current folder is the user's project, and never counts as large.
    """
    path = _user_file(name)
    if path is None or path.stem != "__init__" or (is_target and path.is_relative_to(Path.cwd())):
        return None
    return path.parent if any(islice(path.parent.rglob("*.py"), _MAX_PARSED_FILES, None)) else None


def _digest(folder: Path) -> str:
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py"))))
    return f"its Python files have the digest {digest.hexdigest()[:20]}\n"


def _user_file(module: str) -> Path | None:
    parts = module.split(".")
    if parts[0] in ("fedrun", "__main__"):
        return None
    folders, spec = [str(Path.cwd()), *sys.path], None
    for part in parts:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or [])
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    path = Path(str(spec.origin))
    return None if _is_installed(path) else path


def _is_installed(path: Path) -> bool:
    is_library = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_library or path.is_relative_to(sysconfig.get_path("stdlib"))


def _imported_names(module: str, path: Path) -> list[str]:
    package = module.split(".") if path.stem == "__init__" else module.split(".")[:-1]
    names = []
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base = [*base, node.module] if node.module else base
            names += [".".join([*base, alias.name]) for alias in node.names]
    return names
