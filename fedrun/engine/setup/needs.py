"""Estimating a run's memory and work, to choose its workers and refuse what cannot fit."""

from dataclasses import dataclass

import numpy as np

from fedrun.config.schema import Settings
from fedrun.contracts.part import Part
from fedrun.data.federated import FederatedData
from fedrun.engine.local.batches import epoch_bytes, rows_per_batch
from fedrun.engine.machine.hardware import Resources
from fedrun.engine.network.network import Network, unpadded_length
from fedrun.errors import UsageError
from fedrun.parts import objects
from fedrun.support import console, limits

_LEAST_PER_WORKER = 2e8  # bytes, for Python and PyTorch alone
_COPIES_OF_UPDATES = 3  # the updates, and the copies that a stage makes to sort or compare them
_SAMPLE_ROWS = 100
_CHUNK_AND_CACHE_BYTES = 5e8


@dataclass
class ResourceNeeds:
    """The memory and computation that a run needs. Sizes are in bytes, for each process."""

    settings: Settings
    data: FederatedData
    network: Network
    cohort: int
    bytes_per_client: int  # the size of one client's state
    gathers_rows: bool  # whether a stage needs all of the cohort's updates at once
    parts: list[Part]
    is_linear: bool

    def __post_init__(self) -> None:
        config, size = self.settings.client, float(self.data.sizes.mean())
        if config.steps_per_epoch:
            size = config.steps_per_epoch * rows_per_batch(config.batch_size, round(size))
        self.examples_per_round = self.cohort * config.epochs * size
        self.steps_per_client = (
            config.epochs * size / rows_per_batch(config.batch_size, round(size))
        )
        self.flops_per_round = self.examples_per_round * self.network.cost.flops

        clients_by_last_round = min(len(self.data.sizes), self.settings.rounds * self.cohort)
        self.client_state_bytes = clients_by_last_round * self.bytes_per_client
        # During a round, the cohort has both its old and its new state.
        self._peak_state_bytes = self.client_state_bytes + self.cohort * self.bytes_per_client
        gathered_updates = _COPIES_OF_UPDATES * self.cohort if self.gathers_rows else 0
        self.gathered_bytes = gathered_updates * self.network.initial_weights.nbytes

    @property
    def training_bytes(self) -> float:
        """Estimate generously what training takes in a process, besides the model and data."""
        network, config = self.network, self.settings.client
        held = self._peak_state_bytes + self.gathered_bytes + sum(self._declared_bytes().values())
        rows = rows_per_batch(config.batch_size, int(self.data.sizes.max()))
        values = (config.epochs + 10) * network.layout.size + 3 * rows * network.cost.activations
        return 2 * held + values * network.inputs.dtype.itemsize + _CHUNK_AND_CACHE_BYTES

    def workers(self, resources: Resources) -> int:
        targets = self.settings.targets
        in_script = any(target.startswith(("__main__.", objects.PREFIX)) for target in targets)
        if isinstance(self.settings.workers, int):
            if self.settings.workers > 1 and any(name.startswith("__main__.") for name in targets):
                raise UsageError(
                    "Workers cannot import code from __main__. Move it into a module, or pass "
                    "the class or function itself to fedrun.run."
                )
            resources.device(self.settings.workers - 1)  # It raises if there are too few GPUs.
            return self.settings.workers
        # A linear model's round is so short that communication would cost more than it saves.
        # Objects would be copied to each worker, and a Dataset may be large.
        if in_script or self.is_linear or self.spills(resources, 1):
            return 1
        held = self.client_state_bytes + self.gathered_bytes + sum(self._declared_bytes().values())
        most = resources.memory // 2 // max(held, 1)
        return max(1, int(min(most, resources.workers(self.flops_per_round, self.cohort))))

    def check_memory(self, resources: Resources, processes: int) -> None:
        if steps := self.settings.client.steps_per_epoch:
            epoch = epoch_bytes(self.settings.client, int(self.data.sizes.max()))
            limits.check_fits(2 * epoch, f"The batches of client.steps_per_epoch={steps:,}")
        if processes > 1 and processes * _LEAST_PER_WORKER > limits.memory():
            raise UsageError(
                f"workers={processes} need {console.size(_LEAST_PER_WORKER)} each, and the limit "
                f"is the {console.size(limits.memory())} of memory. Use fewer."
            )
        held = {"the cohort's gathered updates (see cohort)": float(self.gathered_bytes)}
        if not resources.gpus:  # On a GPU these are in the card's memory.
            held |= self._declared_bytes()
            limits.check_fits(self._least_batch_bytes(), "One batch (see client.batch_size)")
        _check_fits_in_half(held, processes, resources.memory, "of memory")
        _check_fits_in_half(held, 1, resources.ulimit.memory, "that ulimit leaves this process")
        # State on disk is mapped into the process, so it counts here all the same.
        held["the clients' state"] = self._peak_state_bytes
        address_space = resources.ulimit.with_mapped_files
        _check_fits_in_half(held, 1, address_space, "that ulimit -v leaves this process")
        if processes > 1 and self.spills(resources, processes):
            raise UsageError(
                f"Each client that has trained keeps state, up to "
                f"{console.size(self.client_state_bytes)}, and every worker holds all of it. That "
                "is too much for memory, and only a lone worker keeps it on disk. Set workers=1.",
                {"workers": 1},
            )

    def spills(self, resources: Resources, processes: int) -> bool:
        """Return whether the clients' state is too large for memory, and is kept on disk."""
        if self._peak_state_bytes + self.gathered_bytes > resources.ulimit.memory / 2:
            return True
        return (self.client_state_bytes + self.gathered_bytes) * processes > resources.memory / 2

    def _declared_bytes(self) -> dict[str, float]:
        declared: dict[str, float] = {}
        for part in self.parts:
            declared |= part.memory_needed(self.settings, self.network.initial_weights, self.cohort)
        return declared

    def _least_batch_bytes(self) -> float:
        """Return a lower bound on a batch's activations, or 0 if the model might not keep them."""
        network = self.network
        if not network.is_trusted:
            return 0
        rows = rows_per_batch(self.settings.client.batch_size, int(self.data.sizes.max()))
        values = rows * network.cost.activations / 2  # The backward pass needs about half.
        tokens = None if self.data.items else network.inputs.tokens
        if tokens:  # Padding is cut off, and attention is quadratic.
            sample = self.data.train.take(np.arange(min(len(self.data.train), _SAMPLE_ROWS)))
            ids = network.inputs.upload_rows(sample.x)
            values *= (unpadded_length(ids, tokens.padding) / ids.shape[-1]) ** 2
        return values * network.inputs.dtype.itemsize


def _check_fits_in_half(held: dict[str, float], processes: int, limit: float, of_what: str) -> None:
    """Refuse a run that needs over half the limit, since data and checkpoints need room too."""
    if sum(held.values()) * processes <= limit / 2:
        return
    sizes = " and ".join(f"{console.size(size)} for {what}" for what, size in held.items() if size)
    where = f", in each of {processes} workers" if processes > 1 else ""
    raise UsageError(
        f"This run needs {sizes}{where}. The limit is half of the {console.size(limit)} {of_what}. "
        "Choose smaller sizes or a smaller model, or allow it more memory."
    )
