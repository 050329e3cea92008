"""What a run asks of the machine, and so how many workers it gets."""

from dataclasses import dataclass

from fedrun.config.schema import Settings
from fedrun.data.examples import FederatedData
from fedrun.engine.local.batches import batch_rows, epoch_bytes
from fedrun.engine.machine.hardware import Allowance
from fedrun.engine.network.network import Network
from fedrun.errors import UsageError
from fedrun.parts import objects
from fedrun.support import console, limits

_LEAST_PER_WORKER = 2e8  # bytes, for Python and PyTorch alone
_COPIES_OF_ROWS = 3  # the rows, and what a stage that sorts or compares them makes


@dataclass(frozen=True)
class Needs:
    settings: Settings
    data: FederatedData
    network: Network
    cohort: int
    bytes_per_client: int  # of state
    gathers_rows: bool

    @property
    def examples_per_round(self) -> float:
        config, size = self.settings.client, float(self.data.sizes.mean())
        if config.steps_per_epoch:
            size = config.steps_per_epoch * batch_rows(config.batch_size, round(size))
        return self.cohort * config.epochs * size

    @property
    def flops_per_round(self) -> float:
        return self.examples_per_round * self.network.cost.flops

    @property
    def client_state_bytes(self) -> int:
        """The most that the clients' state can grow to, in each process."""
        seen = min(len(self.data.sizes), self.settings.rounds * self.cohort)
        return seen * self.bytes_per_client

    @property
    def gathered_bytes(self) -> int:
        """In each process."""
        rows = _COPIES_OF_ROWS * self.cohort if self.gathers_rows else 0
        return rows * self.network.initial_weights.nbytes

    def workers(self, allowance: Allowance) -> int:
        in_script = any(
            own.startswith(("__main__.", objects.PREFIX)) for own in self.settings.targets
        )
        if isinstance(self.settings.workers, int):
            if in_script and self.settings.workers > 1:
                raise UsageError(
                    "Workers cannot import an object, or code from __main__. Move it into a module."
                )
            allowance.device(self.settings.workers - 1)
            return self.settings.workers
        # A linear model's round is too short to repay the reduction and a server step in each.
        if in_script or self.network.is_linear:
            return 1
        most = allowance.memory // 2 // max(self.client_state_bytes + self.gathered_bytes, 1)
        return max(1, int(min(most, allowance.workers(self.flops_per_round, self.cohort))))

    def check_memory(self, allowance: Allowance, processes: int) -> None:
        if steps := self.settings.client.steps_per_epoch:
            epoch = epoch_bytes(self.settings.client, int(self.data.sizes.max()))
            limits.check_fits(2 * epoch, f"The batches of client.steps_per_epoch={steps:,}")
        if processes > 1 and processes * _LEAST_PER_WORKER > limits.memory():
            raise UsageError(
                f"workers={processes} need {console.size(_LEAST_PER_WORKER)} each, and the limit "
                f"is the {console.size(limits.memory())} of memory. Use fewer."
            )
        if self.gathered_bytes * processes > allowance.memory / 2:
            raise UsageError(
                "A stage needs all the cohort's updates at once: up to "
                f"{console.size(self.gathered_bytes)} in each of {processes} processes, more than "
                f"half of the {console.size(allowance.memory)} of memory. Use a smaller cohort, "
                "fewer workers or a smaller model."
            )
        if processes > 1 and self.spills(allowance, processes):
            raise UsageError(
                f"Each client that has trained keeps state, up to "
                f"{console.size(self.client_state_bytes)}, and every worker holds all of it. That "
                "is too much for memory, and only a lone worker keeps it on disk. Set workers=1.",
                {"workers": 1},
            )

    def spills(self, allowance: Allowance, processes: int) -> bool:
        """Whether the clients' state is kept on disk."""
        return (self.client_state_bytes + self.gathered_bytes) * processes > allowance.memory / 2
