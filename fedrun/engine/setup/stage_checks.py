"""Whether the stages make sense with the rest of the run, found out before it trains."""

from typing import Any

from fedrun.contracts.algorithm import Algorithm
from fedrun.contracts.server import Server
from fedrun.contracts.stage import Stage
from fedrun.engine.local.chunk import ChunkTrainer
from fedrun.engine.local.local_parameters import LocalParameters
from fedrun.engine.network.network import Network
from fedrun.engine.round.stages import Stages
from fedrun.engine.setup import trial
from fedrun.engine.state import State, cloned
from fedrun.errors import UsageError
from fedrun.parts.hooks import overrides
from fedrun.support import seeds


def check_stages(
    stages: Stages, algorithm: Algorithm, network: Network, local_parameters: LocalParameters
) -> None:
    acting = [*stages.sending, *stages.gathering, *["aggregate"] * stages.aggregates]
    if acting and (algorithm.pools_clients or not local_parameters.sent_size):
        raise UsageError(
            f"{type(algorithm).__name__} sends no update from clients to a server, so {acting[0]}= "
            "has nothing to act on. Run that baseline by itself."
        )
    if stages.hiding and network.habits.changing:
        raise UsageError(
            f"The model changes {network.habits.changing[0]} as it runs, through which one "
            f"client's data would reach the others past {stages.hiding[0]}=. Keep it constant."
        )


def stage_facts(
    stages: Stages, trainer: ChunkTrainer, local_parameters: LocalParameters, state: State
) -> dict[str, dict[str, Any]]:
    """Let each stage check the start, and then describe itself."""
    facts = {}
    for group, stage in stages.by_group.items():
        own, start = cloned(state.parts[group]), local_parameters.narrowed(state.weights)
        rng = seeds.generator(trainer.plan.settings.seed, f"{group} start", state.round)
        ids = list(range(trainer.plan.settings.cohort_of(len(trainer.plan.data.sizes))))
        server = Server(round=state.round, share=0.0, state=own, start=start, ids=ids, rng=rng)
        if overrides(stage, Stage, "check_start"):
            for update in trial.sample_updates(trainer, state):
                stage.check_start(update, server)
        facts[group] = stage.describe(server)
    return {group: own for group, own in facts.items() if own}
