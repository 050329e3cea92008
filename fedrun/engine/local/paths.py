"""Choose the objective that computes a chunk's gradients."""

from dataclasses import replace

import numpy as np

from fedrun.engine.compiled.objective import CompiledObjective
from fedrun.engine.compiled.rules import why_not_compiled
from fedrun.engine.gradients.linear import LinearObjective, is_one_matrix
from fedrun.engine.gradients.module import ModuleObjective
from fedrun.engine.gradients.objective import Objective, Problem
from fedrun.engine.gradients.perceptron import PerceptronObjective
from fedrun.engine.gradients.replayed import ReplayedObjective
from fedrun.engine.gradients.subspace import SubspaceObjective
from fedrun.engine.gradients.trees import TreeObjective
from fedrun.engine.local.batches import rows_per_batch
from fedrun.engine.local.plan import Plan
from fedrun.engine.state import clone_tensors


def make_objective(plan: Plan, problem: Problem) -> Objective:
    if not trace_holds(plan, problem.sizes):
        return _plain_objective(plan, problem)
    problem, largest = replace(problem, form=plan.form), int(problem.sizes[0])
    if largest <= plan.subspace_rows:
        return SubspaceObjective(problem, replays=plan.uses_cuda_graphs)
    closed_form: Objective | None = None
    if plan.is_linear and not plan.takes_trees and is_one_matrix(problem):
        closed_form = LinearObjective(problem)
    elif plan.has_closed_form:
        closed_form = PerceptronObjective(problem)
    # The server's rows may come in larger batches than any client's.
    batch_size = rows_per_batch(plan.settings.client.batch_size, largest)
    if plan.compiled and not why_not_compiled(plan.network, plan.compiled.chain, batch_size):
        return CompiledObjective(problem, plan.compiled, closed_form)
    if closed_form:
        return closed_form
    kind = TreeObjective if plan.takes_trees else ModuleObjective
    return ReplayedObjective(problem, kind) if plan.uses_cuda_graphs else kind(problem)


def trace_holds(plan: Plan, sizes: np.ndarray, training: bool = True) -> bool:
    """Return whether the user's code still does what was traced, on these clients' batches."""
    if plan.trace is None or plan.trace.is_fixed or not plan.relies_on_trace:
        return True
    batch_size = rows_per_batch(plan.settings.client.batch_size, int(sizes[0]))
    lengths = {*np.minimum(sizes, batch_size).tolist(), *(sizes % batch_size).tolist()} - {0}
    return plan.trace.holds_for(lengths, training)


def as_written(plan: Plan, objective: Objective) -> Objective:
    """Return an objective that goes on from this one's buffers, and runs the module itself."""
    buffers = clone_tensors(objective.buffers)
    plain = _plain_objective(plan, objective.problem)
    for name, buffer in buffers.items():
        plain.buffers[name].copy_(buffer)
    return plain


def _plain_objective(plan: Plan, problem: Problem) -> Objective:
    return (TreeObjective if plan.takes_trees else ModuleObjective)(replace(problem, form=None))
