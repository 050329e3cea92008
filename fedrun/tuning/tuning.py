"""A tuning's course: waves of trials, the end of promising pruned ones, then fresh seeds.

Each wave follows from the folders of the earlier ones, so a tuning that is started again passes
through what it has done, and goes on as if unbroken.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config.compose import MOST_JOBS, Composer
from fedrun.config.composed import Composed, ComposedSweep
from fedrun.config.values import key_of
from fedrun.errors import Diverged, FedrunError, Interrupted, UsageError
from fedrun.report.outcomes import conclude
from fedrun.runs import folder as run_folder
from fedrun.runs.entry import say_how_to_resume, with_ranks
from fedrun.runs.folder import MANIFEST, RECORD, TUNING, Job, shown
from fedrun.runs.storage import locked, read_json, write_json, writing
from fedrun.support import console
from fedrun.support.extras import require
from fedrun.sweeps.jobs import Outcome, attempt, check_jobs
from fedrun.sweeps.launch import run_jobs
from fedrun.sweeps.manifest import add_jobs, job_name

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks
    from fedrun.tuning.rows import Row


@dataclass(frozen=True)
class Command:
    overrides: list[str]
    config_dir: str | None
    config_name: str | None
    trials: int
    seeds: int
    batch: int
    pruning: bool = True


def resume(folder: Path, overrides: Sequence[str]) -> int:
    stored = read_json(folder / TUNING)
    command, changed = Command(**stored["command"]), set(map(key_of, overrides))
    kept = [line for line in command.overrides if key_of(line) not in changed]
    with run_folder.working_in(Path(stored["workdir"])):
        return tune(replace(command, overrides=[*kept, *overrides]), folder)


def tune(command: Command, folder: Path | None = None) -> int:
    from fedrun.tuning.rows import refuse_conditions, rows_of

    require("fedrun tune", "tune", "optuna")
    for name in ("trials", "seeds", "batch"):
        if not 1 <= getattr(command, name) <= MOST_JOBS:
            raise UsageError(f"--{name} must be from 1 to {MOST_JOBS:,}.")
    composer = Composer(command.config_dir, command.config_name)
    rows, composed = rows_of(composer, command.overrides)
    if folder is None:  # A search that is resumed has begun already.
        refuse_conditions(rows, composer.flags)

    def lead(ranks: "Ranks | None") -> int:
        root = folder or run_folder.new_folder(rows[0].settings, composed.folder, "tune")
        with locked(root):
            tuning = _Tuning(command, root, rows, composer, composed, ranks)
            try:
                for first in range(0, command.trials, command.batch):
                    tuning.run_wave(range(first, min(first + command.batch, command.trials)))
                tuning.finish_rising_trials()
            except Interrupted:
                say_how_to_resume(root)
                raise
            return tuning.run_winners()

    return with_ranks(lead)


@dataclass
class _Tuning:
    command: Command
    folder: Path
    rows: list["Row"]
    composer: Composer
    composed: ComposedSweep
    ranks: "Ranks | None"

    def __post_init__(self) -> None:
        path = self.folder / TUNING
        if not path.exists() and any((self.folder / own).exists() for own in (RECORD, MANIFEST)):
            raise UsageError(f"{shown(self.folder)} holds other runs. Choose another name.")
        # The values that were tried are kept, since another CPU might propose others.
        self.stored: dict[str, Any] = (
            read_json(path) if path.exists() else {"rows": {}, "final": {}}
        )
        for row in self.rows:
            search = {"ranges": [asdict(own) for own in row.ranges], "batch": self.command.batch}
            search |= {} if self.command.pruning else {"pruning": False}
            had = self.stored["rows"].setdefault(row.name, {"search": search, "tried": []})
            if had["search"] != search:
                line = (
                    f"{row.name} was searched in other ranges, or with another --batch or pruning"
                )
                raise run_folder.refusal(self.folder, "another search", [line])

    def run_wave(self, numbers: range) -> None:
        from fedrun.tuning import search

        wave: dict[Path, tuple[Row, int]] = {}
        lines: dict[Path, list[str]] = {}
        for row in [row for row in self.rows if row.ranges]:
            tried = self.stored["rows"][row.name]["tried"]
            if len(tried) < numbers.stop:
                places = search.proposed(
                    row.trials, self.command.batch, len(row.ranges), row.settings.seed
                )
                tried[numbers.start :] = [
                    [own.value(at) for own, at in zip(row.ranges, one, strict=True)]
                    for one in places
                ]
            bars = search.bars(row.trials, row.settings) if self.command.pruning else {}
            rule = ",".join(f"[{round},{row.sign * bar!r}]" for round, bar in bars.items())
            for number in numbers:
                folder = self.folder / "trials" / row.name / str(number + 1)
                wave[folder] = row, number
                lines[folder] = [*row.overrides, *row.having(tried[number]), f"stop.bars=[{rule}]"]

        self._run_trials(wave, lines, is_first=numbers.start == 0)

    def finish_rising_trials(self) -> None:
        """Run the pruned trials that might still overtake the best one to their end."""
        wave: dict[Path, tuple[Row, int]] = {}
        lines: dict[Path, list[str]] = {}
        for row in self.rows:
            tried = self.stored["rows"][row.name]["tried"]
            for number, trial in enumerate(row.trials):
                if trial.might_overtake(row.trials[row.best]):
                    folder = self.folder / "trials" / row.name / f"{number + 1}_unpruned"
                    wave[folder] = row, number
                    lines[folder] = [*row.overrides, *row.having(tried[number]), "stop.bars=[]"]
        if wave:
            self._run_trials(wave, lines, is_first=False)

    def _run_trials(
        self, wave: dict[Path, tuple["Row", int]], lines: dict[Path, list[str]], is_first: bool
    ) -> None:
        """`wave` has each folder's row and the number of its trial, which may be a repeat."""
        firsts = [folder for folder, (_, number) in wave.items() if is_first and number == 0]
        with console.quiet(warnings=is_first):
            jobs, outcomes = self._run(self.folder / "trials", lines, firsts)
        for job, outcome in zip(jobs, outcomes, strict=True):
            _raise_unless_result(job, outcome)
        for folder, (row, number) in wave.items():
            chosen = self.stored["rows"][row.name]["tried"][number]
            trial = row.read_trial(chosen, folder)
            row.trials[number : number + 1] = [trial]
            ending = trial.ending
            if ending != "diverged":
                last = max(trial.curve, default=0)
                ending += f", {row.tag} {row.sign * trial.score:.4g} in round {last}"
            count = f"{number + 1}/{self.command.trials}"
            console.say(f"{row.name} {count}  {' '.join(row.having(chosen))}  {ending}")

    def run_winners(self) -> int:
        lines, final = {}, {}
        firsts: dict[str, Path] = {}  # of the rows that had no trials
        for row in self.rows:
            if (winner := self._winner(row)) is None:
                console.warn(f"Every trial of {row.name} diverged. Lower its rates.", "error")
                continue
            kept = [line for line in row.overrides if key_of(line) != "seed"]
            for seed in range(row.settings.seed + 1, row.settings.seed + 1 + self.command.seeds):
                name = f"{row.name},{job_name({'trial': str(winner[0]), 'seed': str(seed)})}"
                lines[self.folder / name] = [*kept, *row.having(winner[1]), f"seed={seed}"]
                final[name] = row.name
                if not row.ranges:
                    firsts.setdefault(row.name, self.folder / name)
        if not lines:
            return Diverged.exit_status
        self.stored["final"] = final
        status = conclude(self.folder, *self._run(self.folder, lines, firsts.values()))
        return status or Diverged.exit_status * (len({*final.values()}) < len(self.rows))

    def _winner(self, row: "Row") -> tuple[int, list[float]] | None:
        """Its number and values. A row without ranges has only its given settings."""
        if not row.ranges:
            return 0, []
        best, stored = row.best, self.stored["rows"][row.name]
        chosen = stored["tried"][best]
        stored["edges"] = [
            f"{key_of(own.key)}={value} is at the edge of its range, {own.low:g} to {own.high:g}"
            for own, value in zip(row.ranges, chosen, strict=True)
            if own.is_at_edge(value)
        ]
        return None if row.trials[best].ending == "diverged" else (best + 1, chosen)

    def _run(
        self, folder: Path, lines: dict[Path, list[str]], firsts: Collection[Path]
    ) -> tuple[list[Job], list[Outcome]]:
        """Jobs that have ended are passed over, but each row's first vouches for their inputs."""
        composed = {own: self.composer.run(lines[own]) for own in lines}
        jobs = [self._job(own, composed[own]) for own in lines]
        check_jobs(jobs)
        for job in jobs:
            if job.folder in firsts and _ended(job):
                self._check_inputs(job)
        command = asdict(self.command)
        write_json(
            self.folder / TUNING, self.stored | {"command": command, "workdir": str(Path.cwd())}
        )
        with writing(folder):
            folder.mkdir(exist_ok=True)
        add_jobs(folder, jobs, together=True)

        outcomes = {job.folder: _ended(job) for job in jobs}
        if waiting := [job for job in jobs if outcomes[job.folder] is None]:
            sweep = replace(self.composed, jobs=[composed[job.folder] for job in waiting])
            ran = run_jobs(sweep, folder, waiting, self.ranks)
            outcomes |= {job.folder: own for job, own in zip(waiting, ran, strict=True)}
        return jobs, list(filter(None, outcomes.values()))

    def _check_inputs(self, job: Job) -> None:
        """Starting an ended job again refuses other data or code, as it does in a sweep."""
        with console.quiet(warnings=False):
            outcome = attempt(job, self.ranks)
        if outcome.exit_status == UsageError.exit_status:
            raise UsageError(outcome.message)
        _raise_unless_result(job, outcome)

    def _job(self, folder: Path, composed: Composed) -> Job:
        """It must start on the same data and code as the first trials."""
        firsts = tuple(self.folder / "trials" / row.name / "1" for row in self.rows)
        settings, flags = composed.settings, self.composer.flags
        return Job(folder, settings, composed.overrides, Path.cwd(), firsts, flags=flags)


def _ended(job: Job) -> Outcome | None:
    if (run_folder.read_record(job.folder) or {}).get("status") == "diverged":
        return Outcome("diverged", Diverged.exit_status)
    return Outcome("finished") if run_folder.is_finished(job) else None


def _raise_unless_result(job: Job, outcome: Outcome) -> None:
    if outcome.exit_status > 128:
        raise Interrupted(outcome.exit_status - 128)
    if outcome.status not in ("finished", "diverged"):
        kind = UsageError if outcome.exit_status == UsageError.exit_status else FedrunError
        raise kind(f"The trial in {shown(job.folder)} {outcome.status}. {outcome.message}")
