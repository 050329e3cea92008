"""Log to Weights & Biases. Its environment variables, such as WANDB_MODE, apply."""

import os
import secrets
import shutil
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fedrun import Logger, RunInfo
from fedrun.errors import require
from fedrun.runs.storage import read_json, write_json
from fedrun.support import drawing
from fedrun.support.tags import MetricsRow


@dataclass
class WandB(Logger):
    """Keeps one W&B run for each folder, and sends each round once, also after a resume."""

    project: str | None

    def __post_init__(self) -> None:
        require("logger=wandb", "wandb", "wandb")

    def open(self, run: RunInfo) -> None:
        import wandb

        if not (path := run.folder / "wandb.json").exists():
            write_json(path, {"id": secrets.token_hex(8)})
        self._run = wandb.init(
            id=read_json(path)["id"],
            project=self.project or os.environ.get("WANDB_PROJECT", "fedrun"),
            group=run.sweep,
            name=run.folder.name,
            config=run.settings,
            dir=run.folder,
            resume="allow",
            reinit="create_new",
            allow_val_change=True,
            settings=wandb.Settings(init_timeout=30, console="off", quiet=True),
        )
        # W&B cannot resume offline. The new record gets all rounds, and replaces the old one.
        for old in run.folder.glob("wandb/offline-run-*"):
            if not os.path.realpath(self._run.dir).startswith(str(old.resolve())):
                shutil.rmtree(old)
        self._first_round = self._run.starting_step if self._run.resumed else 0
        for row in run.history:
            self.log(row)

    def log(self, row: MetricsRow) -> None:
        if row["round"] >= self._first_round:
            self._run.log(row, step=row["round"])
        else:  # W&B has this round already, but the round may have gained final/ tags since.
            self._run.summary.update({tag: row[tag] for tag in row if tag.startswith("final/")})

    def picture(self, tag: str, round: int, figure: Any) -> None:
        import wandb

        self._run.summary[tag] = wandb.Image(Image.open(drawing.png(figure)))

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status != "finished"))
