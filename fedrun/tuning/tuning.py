"""Run a tuning: try settings, finish promising pruned trials, then run the best on new seeds.

Trials run in batches called waves. Each wave depends only on the folders of earlier waves, so a
restarted tuning skips the runs that have ended, and continues as if it had not been interrupted.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrun.config.compose import MAX_JOBS, Composer
from fedrun.config.composed import ComposedSweep
from fedrun.config.values import key_of
from fedrun.errors import Diverged, FedrunError, Interrupted, UsageError, require
from fedrun.report.outcomes import conclude_sweep
from fedrun.runs import folder as run_folder
from fedrun.runs.entry import run_command, say_how_to_resume
from fedrun.runs.folder import MANIFEST, RECORD, TUNING, Job, format_path
from fedrun.runs.storage import locked, read_json, write_json, writing
from fedrun.support import console
from fedrun.sweeps.jobs import Outcome, check_jobs, try_job
from fedrun.sweeps.launch import run_jobs
from fedrun.sweeps.manifest import add_jobs, job_name

if TYPE_CHECKING:
    from fedrun.engine.machine.ranks import Ranks
    from fedrun.sweeps.side_by_side import Machine
    from fedrun.tuning.methods import TunedMethod


@dataclass(frozen=True)
class TuneCommand:
    """The arguments of `fedrun tune`. They are stored in tune.json for `fedrun resume`."""

    overrides: list[str]
    config_dir: str | None
    config_name: str | None
    trials: int
    seeds: int
    batch: int  # the number of each method's trials in one wave
    pruning: bool = True


def resume(folder: Path, overrides: Sequence[str]) -> int:
    stored = read_json(folder / TUNING)
    command = TuneCommand(**stored["command"])
    changed = set(map(key_of, overrides))
    unchanged = [line for line in command.overrides if key_of(line) not in changed]
    with run_folder.working_in(Path(stored["workdir"])):
        return tune(replace(command, overrides=[*unchanged, *overrides]), folder)


def tune(command: TuneCommand, folder: Path | None = None) -> int:
    from fedrun.tuning.methods import compose_methods, refuse_conditions

    require("fedrun tune", "tune", "optuna")
    for name in ("trials", "seeds", "batch"):
        if not 1 <= getattr(command, name) <= MAX_JOBS:
            raise UsageError(f"--{name} must be from 1 to {MAX_JOBS:,}.")
    composer = Composer(command.config_dir, command.config_name)
    methods, sweep = compose_methods(composer, command.overrides)
    if folder is None:  # A search that has begun may always be resumed.
        for method in methods:
            refuse_conditions(method, composer.flags)

    def run_tuning(ranks: "Ranks | None") -> int:
        from fedrun.sweeps.side_by_side import Machine  # This imports torch.

        root = folder or run_folder.new_folder(methods[0].settings, sweep.folder, "tune")
        with locked(root), Machine(ranks) as machine:
            tuning = _Tuning(command, root, methods, composer, sweep, machine)
            try:
                for first in range(0, command.trials, command.batch):
                    tuning.run_wave(range(first, min(first + command.batch, command.trials)))
                tuning.finish_promising_trials()
            except Interrupted:
                say_how_to_resume(root)
                raise
            return tuning.run_winners()

    return run_command(run_tuning)


@dataclass
class _Tuning:
    """A tuning in progress, which runs the jobs and keeps tune.json up to date."""

    command: TuneCommand
    folder: Path
    methods: list["TunedMethod"]
    composer: Composer
    sweep: ComposedSweep
    machine: "Machine"

    def __post_init__(self) -> None:
        self.first_trials = tuple(self._trial_folder(method, 0) for method in self.methods)
        self.stored: dict[str, Any] = {"rows": {}, "final": {}}
        if (self.folder / TUNING).exists():
            self.stored = read_json(self.folder / TUNING)
        elif (self.folder / RECORD).exists() or (self.folder / MANIFEST).exists():
            raise UsageError(f"{format_path(self.folder)} holds other runs. Choose another name.")
        for method in self.methods:
            search = {"ranges": list(map(asdict, method.ranges)), "batch": self.command.batch}
            if not self.command.pruning:
                search["pruning"] = False
            entry = self.stored["rows"].setdefault(method.name, {"search": search, "tried": []})
            if entry["search"] != search:
                reason = "was searched in other ranges, or with another --batch or pruning"
                differences = [f"{method.name} {reason}"]
                raise run_folder.mismatch_error(self.folder, "another search", differences)
            # This list is saved with `stored`, since another CPU might propose other values.
            method.trial_values = entry["tried"]

    def run_wave(self, numbers: range) -> None:
        from fedrun.tuning.search import propose

        searched = [method for method in self.methods if method.ranges]
        for method in searched:
            if len(method.trial_values) < numbers.stop:
                del method.trial_values[numbers.start :]
                ranges, seed = method.ranges, method.settings.seed
                for positions in propose(method.trials, self.command.batch, len(ranges), seed):
                    pairs = zip(ranges, positions, strict=True)
                    method.trial_values.append([interval.value_at(x) for interval, x in pairs])
        self._run_trials(list(product(searched, numbers)))

    def finish_promising_trials(self) -> None:
        """Repeat, without pruning, the pruned trials that might still overtake the best one."""
        wave = []
        for method in self.methods:
            for number, trial in enumerate(method.trials):
                if trial.might_overtake(method.trials[method.best_index]):
                    wave.append((method, number))
        if wave:
            self._run_trials(wave, is_repeat=True)

    def _trial_folder(self, method: "TunedMethod", number: int, suffix: str = "") -> Path:
        return self.folder / "trials" / method.name / f"{number + 1}{suffix}"

    def _run_trials(self, wave: list[tuple["TunedMethod", int]], is_repeat: bool = False) -> None:
        """Run each (method, trial number from 0), add the result to the method, and print it."""
        from fedrun.tuning.search import bars

        may_prune = self.command.pruning and not is_repeat
        overrides = {}
        for method, number in wave:
            thresholds = bars(method.trials, method.settings) if may_prune else {}
            items = ",".join(f"[{round},{method.sign * bar}]" for round, bar in thresholds.items())
            folder = self._trial_folder(method, number, "_unpruned" if is_repeat else "")
            searched = method.overrides_of(number)
            overrides[folder] = [*method.overrides, *searched, f"stop.bars=[{items}]"]
        is_first_wave = not any(method.trials for method in self.methods)
        with console.quiet(warnings=is_first_wave):
            jobs, outcomes = self._run(self.folder / "trials", overrides, self.first_trials)
        for job, outcome in zip(jobs, outcomes, strict=True):
            _raise_unless_result(job, outcome)
        for (method, number), folder in zip(wave, overrides, strict=True):
            trial = method.read_trial(number, folder)
            method.trials[number : number + 1] = [trial]  # A repeat replaces the pruned trial.
            result = trial.status
            if trial.status != "diverged":
                last = max(trial.curve, default=0)
                result += f", {method.metric} {method.sign * trial.score:.4g} in round {last}"
            count = f"{number + 1}/{self.command.trials}"
            console.say(f"{method.name} {count}  {' '.join(method.overrides_of(number))}  {result}")

    def run_winners(self) -> int:
        """Run each method's best trial on new seeds, print the table and return the exit status."""
        overrides, final = {}, {}
        to_check: dict[str, Path] = {}  # the first run of each method that had no trials
        for method in self.methods:
            best = -1  # A method without ranges runs as it is, under the name trial=0.
            if method.ranges:
                best = method.best_index
                self.stored["rows"][method.name]["edges"] = method.edge_warnings(best)
                if method.trials[best].status == "diverged":
                    message = f"Every trial of {method.name} diverged. Lower its rates."
                    console.warn(message, "error")
                    continue
            fixed = [line for line in method.overrides if key_of(line) != "seed"]
            first_seed = method.settings.seed + 1
            for seed in range(first_seed, first_seed + self.command.seeds):
                name = f"{method.name},{job_name({'trial': str(best + 1), 'seed': str(seed)})}"
                overrides[self.folder / name] = [*fixed, *method.overrides_of(best), f"seed={seed}"]
                final[name] = method.name
                if not method.ranges:
                    to_check.setdefault(method.name, self.folder / name)
        if not overrides:
            return Diverged.exit_status
        self.stored["final"] = final
        status = conclude_sweep(self.folder, *self._run(self.folder, overrides, to_check.values()))
        all_have_winners = len(set(final.values())) == len(self.methods)
        return status if status or all_have_winners else Diverged.exit_status

    def _run(
        self, parent: Path, overrides: dict[Path, list[str]], to_check: Collection[Path]
    ) -> tuple[list[Job], list[Outcome]]:
        """Run a job in each folder of `overrides`, unless that job has already ended.

        Of the jobs that have ended, only those in `to_check` are checked for changed data or code.
        """
        composed = {folder: self.composer.run(lines) for folder, lines in overrides.items()}
        workdir, flags = Path.cwd(), self.composer.flags
        # Every job must start on the same data and code as the first trials.
        jobs = [
            Job(folder, run.settings, run.overrides, workdir, self.first_trials, flags=flags)
            for folder, run in composed.items()
        ]
        check_jobs(jobs)
        for job in jobs:
            if job.folder in to_check and _stored_outcome(job):
                self._check_inputs(job)
        invocation = {"command": asdict(self.command), "workdir": str(workdir)}
        write_json(self.folder / TUNING, self.stored | invocation)
        with writing(parent):
            parent.mkdir(exist_ok=True)
        add_jobs(parent, jobs, together=True)

        outcomes = {job.folder: _stored_outcome(job) for job in jobs}
        if waiting := [job for job in jobs if outcomes[job.folder] is None]:
            sweep = replace(self.sweep, jobs=[composed[job.folder] for job in waiting])
            results = run_jobs(sweep, parent, waiting, jobs, self.machine)
            outcomes |= {job.folder: outcome for job, outcome in zip(waiting, results, strict=True)}
        return jobs, list(filter(None, outcomes.values()))

    def _check_inputs(self, job: Job) -> None:
        """Start an ended job again, which is refused if its data or code has changed."""
        with console.quiet(warnings=False):
            outcome = try_job(job, self.machine.ranks)
        if outcome.exit_status == UsageError.exit_status:
            raise UsageError(outcome.message)
        _raise_unless_result(job, outcome)


def _stored_outcome(job: Job) -> Outcome | None:
    if (run_folder.read_record(job.folder) or {}).get("status") == "diverged":
        return Outcome("diverged", Diverged.exit_status)
    return Outcome("finished") if run_folder.is_finished(job) else None


def _raise_unless_result(job: Job, outcome: Outcome) -> None:
    if outcome.exit_status > 128:  # A signal stopped the job.
        raise Interrupted(outcome.exit_status - 128)
    if outcome.status not in ("finished", "diverged"):
        kind = UsageError if outcome.exit_status == UsageError.exit_status else FedrunError
        raise kind(f"The trial in {format_path(job.folder)} {outcome.status}. {outcome.message}")
