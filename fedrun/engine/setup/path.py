"""Complete a plan on its device: try the user's code, and add the fast paths that it allows."""

from collections.abc import Callable
from dataclasses import replace

from fedrun.engine.compiled import rules
from fedrun.engine.compiled.runner import CompiledNetwork
from fedrun.engine.local.batches import rows_per_batch
from fedrun.engine.local.plan import Plan
from fedrun.engine.setup import trial
from fedrun.engine.setup.experiment import Experiment
from fedrun.engine.state import State
from fedrun.errors import UsageError

# It returns the state of round 0. Trials start there, so that a resumed run chooses the same path.
MakeState = Callable[[], State]


def choose_path(experiment: Experiment, plan: Plan, first_state: MakeState) -> tuple[Plan, str]:
    """Return the plan, and the reason if a user's module must run as it is written."""
    network = experiment.network
    plan = replace(plan, compiled=_compile(experiment, plan))
    why_not_traced = "" if network.is_trusted else experiment.why_not_traced
    if plan.form and not network.is_trusted:
        network.has_fast_convolutions = False
        as_written = replace(plan, trace=None, compiled=None, why_no_subspace="not traced")
        expected = trial.first_gradient(as_written, experiment.task, first_state())
        network.has_fast_convolutions = "conv2d" in plan.form.functions
        network.watch_wide_layers(plan.form.dense_weights)
        if not trial.gives_gradient(plan, experiment.task, first_state(), expected):
            network.has_fast_convolutions = False
            plan, why_not_traced = as_written, "a fast path gives other results"
    return _restrict_batching(experiment, plan, first_state), why_not_traced


def _compile(experiment: Experiment, plan: Plan) -> CompiledNetwork | None:
    network, needs, wanted = experiment.network, experiment.needs, plan.settings.engine.compile
    if wanted == "auto":
        wanted = rules.is_worth_loading(needs.flops_per_round, needs.steps_per_client)
    if not wanted:
        return None
    chain = plan.form.chain if plan.form else None
    batch_size = rows_per_batch(plan.settings.client.batch_size, int(plan.data.sizes.max()))
    if experiment.stages.private:
        obstacle = "each example needs a gradient of its own"
    elif plan.data.is_sparse:
        obstacle = "the rows are sparse"
    elif plan.form is None:
        obstacle = f"the model is not traced ({experiment.why_not_traced})"
    else:
        obstacle = rules.why_not_compiled(network, chain, batch_size)
    if obstacle and plan.settings.engine.compile is True:
        raise UsageError(f"engine.compile=true, but {obstacle}.", {"engine.compile": "auto"})
    return (
        CompiledNetwork(chain, network.layout, network.inputs.dtype)
        if chain and not obstacle
        else None
    )


def _restrict_batching(experiment: Experiment, plan: Plan, first_state: MakeState) -> Plan:
    """Return a plan that batches clients only if that gives the same results as training alone."""
    settings, algorithm, task = experiment.settings, experiment.algorithm, experiment.task
    if not settings.algo.is_built_in and trial.mixes_clients(plan, algorithm, task):
        experiment.warnings.append(
            "client_update combines the rows of several clients. Which clients share a call is "
            "up to the engine, so each now gets a call of its own, where a median or a mean "
            "over dim=0 changes nothing. Reduce with dim=1. An aggregator belongs in a "
            "fedrun.Stage's aggregate, chosen with aggregate=custom."
        )
        return replace(plan, why_not_batched="client_update combines clients")
    if settings.algo.is_built_in and settings.task.is_built_in and experiment.network.is_trusted:
        return plan  # fedrun's tests already compare these parts batched and alone.
    is_alone = plan.clients_per_chunk(int(plan.data.sizes.min())) == 1
    # Private steps batch their examples, so they gain from a trial even if clients train alone.
    if is_alone and (plan.why_not_batched or not experiment.stages.private):
        return replace(plan, may_batch_examples=False)
    # A chunk falls back on the module itself if its trace is outdated, so that is what is tried.
    plain = replace(
        plan, compiled=None, trace=plan.trace if experiment.network.is_trusted else None
    )
    tried = trial.try_batching(plain, algorithm, task, experiment.local_parameters, first_state())
    return replace(plan, why_not_batched=tried.why_not_batched, padded=tried.padded)
