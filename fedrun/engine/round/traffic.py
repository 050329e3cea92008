"""Counting the bytes that a round would send if the clients were real machines."""

from collections.abc import Mapping

from fedrun.contracts.server import Server
from fedrun.contracts.stage import BUFFERS
from fedrun.engine.local.chunk import ChunkResult, ChunkTrainer, is_vector
from fedrun.engine.machine.ranks import Ranks
from fedrun.engine.round.draw import DrawnCohort
from fedrun.engine.state import State


class Traffic:
    """The uploads and downloads of the round that follows `state`."""

    def __init__(self, trainer: ChunkTrainer, state: State) -> None:
        self._state, self._algorithm = state, trainer.algorithm
        self._vector_size = trainer.local_parameters.sent_size
        buffers = trainer.local_parameters.sent_buffers(state.buffers)
        self._buffer_bytes = sum(buffer.nbytes for buffer in buffers.values())
        self._uploads: dict[str, float] = {}  # of all clients, by the name of the value
        self._server_state_bytes = 0  # the most that one client has read
        self.compressed: set[str] = set()  # the names of the values whose bytes a stage has given

    def update_bytes(self, result: ChunkResult) -> dict[str, float]:
        """Return the size of each value in one client's update, before any stage compresses it."""
        sizes: dict[str, float] = {}
        for name, rows in result.update.items():
            if name == BUFFERS:
                sizes[name] = self._buffer_bytes
            elif is_vector(name, result.update):  # In a subspace, it is shorter than what is sent.
                sizes[name] = self._vector_size * rows.element_size()
            else:
                sizes[name] = rows[0].numel() * self._state.weights.element_size()
        return sizes

    def count_upload(self, sizes: Mapping[str, float], clients: int = 1) -> None:
        for name, size in sizes.items():
            self._uploads[name] = self._uploads.get(name, 0) + clients * size

    def count_download(self, result: ChunkResult) -> None:
        read, sent_once = result.server_state_read, self._algorithm.sent_once
        size = sum(value.nbytes for name, value in read.items() if name not in sent_once)
        self._server_state_bytes = max(self._server_state_bytes, size)

    def combine(self, ranks: Ranks) -> None:
        """Replace this rank's counts by those of all ranks together."""
        by_rank = ranks.gather((self._uploads, self._server_state_bytes, set(self.compressed)))
        self._uploads = {}
        for uploads, server_state_bytes, compressed in by_rank:
            self.count_upload(uploads)
            self.compressed |= compressed
            self._server_state_bytes = max(self._server_state_bytes, server_state_bytes)

    def correct(self, server: Server, clients: int) -> None:
        """Use the sizes that the algorithm has given, except for values that were compressed."""
        for name, values in server.upload_sizes.items():
            if name not in self.compressed:
                self._uploads[name] = (
                    round(clients * float(values)) * self._state.weights.element_size()
                )

    def totals(self, cohort: DrawnCohort, is_delta_used: bool) -> tuple[float, float]:
        """Return the bytes sent up and down in the run so far, this round included.

        A delta that the server's step does not use exists only for the logs, and is not counted.
        """
        up = sum(size for name, size in self._uploads.items() if is_delta_used or name != "delta")
        width = self._state.weights.element_size()
        up += cohort.reported_losses * width
        down = cohort.contacted * (self._vector_size * width + self._server_state_bytes)
        values = self._algorithm.download_size(cohort.ids.tolist(), cohort.contacted)
        if values is not None:
            down = round(float(values)) * width
        down += cohort.contacted * self._buffer_bytes
        # A state without totals is assumed to have sent the same in each of its rounds.
        before = self._state.traffic or (up * self._state.round, down * self._state.round)
        return before[0] + up, before[1] + down
