"""Find out what a module computes, by running it on a few rows. Fast paths are chosen from that."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrun.config.schema import Settings
from fedrun.contracts.task import Task
from fedrun.data.federated import FederatedData
from fedrun.data.streaming.randomness import find_generators
from fedrun.engine.network.calls import Recording, Untraceable, record
from fedrun.engine.network.chain import Chain, read_chain
from fedrun.engine.network.derivatives import plain_kernels
from fedrun.engine.network.network import Network
from fedrun.engine.network.side_effects import without_side_effects
from fedrun.engine.network.standard_loss import StandardLoss, read_loss
from fedrun.parts.hooks import overrides
from fedrun.support import private_torch, trees
from fedrun.support.trees import Tree

_ROWS = 2


class Form(NamedTuple):
    """The facts that the fast paths rely on."""

    functions: frozenset[str]  # that the module calls
    dense_weights: frozenset[str]  # the parameters that are used only once, and by `linear`
    chain: Chain | None
    has_traced_loss: bool  # whether the loss, too, only computes
    loss: StandardLoss | None
    is_linear: bool  # whether the task gets the outputs of one dense layer
    is_perceptron: bool  # the same for dense layers with a ReLU between each and the next


class _Recordings(NamedTuple):
    module: Recording
    loss: Recording | None  # None in evaluation mode, and if the loss cannot or need not be traced


class Trace:
    """Raises `Untraceable` unless the module calls only known functions and has no side effects.

    fedrun's own models and tasks are tested, so they are neither watched nor checked again.
    """

    def __init__(self, network: Network, task: Task, data: FederatedData, own_task: bool) -> None:
        self._network, self._task, self._own_task = network, task, own_task
        _check_module(network, data)
        self.is_fixed = network.is_trusted and not own_task  # whether nothing can change it
        self._sample = network.inputs.load(data.sample(_ROWS))
        if any(part.shape[:1] != (_ROWS,) for part in trees.tensors_in(self._sample)):
            raise Untraceable("a batch has tensors that are not by row")
        self._first = {mode: self._record(_ROWS, mode, is_first=True) for mode in (True, False)}
        self._forms: dict[tuple[int, bool], Form | None] = {}  # by rows, and whether in training
        self._expected = {mode: self._read(first) for mode, first in self._first.items()}
        self.form = self._expected[True]
        if self.form.chain and self._expected[False].chain != self.form.chain.without_dropout():
            raise Untraceable("its layers differ in evaluation mode")

    def holds_for(self, lengths: Iterable[int], training: bool = True) -> bool:
        """Return whether the code still makes its calls, and has its form at these batch lengths.

        Other code may have changed a value that the module reads, and a module may branch on the
        length of its batch.
        """
        if self.is_fixed:
            return True
        with suppress(Untraceable, Exception):
            if self._record(_ROWS, training) == self._first[training]:
                return all(self._form_at(n, training) == self._expected[training] for n in lengths)
        return False

    def _form_at(self, rows: int, training: bool) -> Form | None:
        if (rows, training) not in self._forms:
            self._forms[rows, training] = None
            with suppress(Untraceable, Exception):  # The plain path reports an error properly.
                self._forms[rows, training] = self._read(self._record(rows, training))
        return self._forms[rows, training]

    def _record(self, rows: int, training: bool, is_first: bool = False) -> _Recordings:
        network, module = self._network, self._network.module
        repeated = trees.map_tensors(lambda part: part[torch.arange(rows) % _ROWS], self._sample)
        x, labels = network.inputs.upload_tree(repeated)
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        given = dict(module.named_parameters()) | buffers
        if network.dropout:
            network.dropout.value = network.dropout.uses = 0

        def run(x: Tree) -> Tree:
            args, kwargs = network.call.arguments(x)
            if buffers:
                return functional_call(module, buffers, args, kwargs)
            return module(*args, **kwargs)

        def record_module() -> tuple[Recording, Tree]:
            with plain_kernels(module):
                return record(run, [x], given)

        was_training = module.training
        module.train(training)
        try:
            of_module, outputs = _watched(record_module, is_first and not network.is_trusted)
        finally:
            module.train(was_training)
        if not (training and self._own_task):
            return _Recordings(of_module, None)
        outputs = trees.map_tensors(Tensor.detach, outputs)
        arguments = [network.output_format(outputs, network.inputs.dtype), network.targets(labels)]
        return _Recordings(of_module, self._record_loss(arguments, is_first))

    def _record_loss(self, arguments: list[Tree], is_first: bool) -> Recording | None:
        task = self._task
        if is_first:
            with torch.enable_grad():  # The outputs are detached, so a gradient has another source.
                if task.training_loss(*trees.copy(arguments)).requires_grad:
                    raise Untraceable("the loss reads the model's weights")
        elif self._first[True].loss is None:
            return None

        def compute(outputs: Tree, targets: Tree) -> Tree:
            if overrides(task, Task, "gradient"):
                task.gradient(outputs, targets)
            if overrides(task, Task, "training_loss"):
                task.loss(outputs, targets)
            return task.training_loss(outputs, targets)

        with suppress(Untraceable):
            return _watched(lambda: record(compute, arguments, {})[0], is_first)
        return None

    def _read(self, recordings: _Recordings) -> Form:
        network, calls = self._network, recordings.module.calls
        trained = [name for name, p in network.module.named_parameters() if p.requires_grad]
        chain = read_chain(recordings.module, trained)
        uses = Counter(value.source for call in calls for value in call.tensors)
        weights = [call.tensors[1].source for call in calls if call.name == "linear"]
        dense_weights = frozenset(name for name in trained if name in weights and uses[name] == 1)

        loss, is_perceptron, is_linear = None, False, False
        if chain and network.output_format.one_logit_axis is None:
            is_perceptron = chain.is_perceptron and not network.bf16
            is_linear = is_perceptron and len(chain.layers) == 1
            if self._task.standard_loss:
                loss = StandardLoss(self._task.standard_loss)
            elif recordings.loss:
                loss = read_loss(recordings.loss, chain.output_size, chain.ends_in_log_softmax)
            # Cross-entropy begins with a log-softmax, and a second one changes nothing.
            if chain.ends_in_log_softmax and loss and loss.name != "cross_entropy":
                loss = None
        has_traced_loss = not self._own_task or recordings.loss is not None
        functions = frozenset(call.name for call in calls)
        return Form(
            functions, dense_weights, chain, has_traced_loss, loss, is_linear, is_perceptron
        )


def trace_network(
    settings: Settings, network: Network, task: Task, data: FederatedData
) -> tuple[Trace | None, str]:
    """Return the trace, or else the reason why there is none."""
    own_task = not settings.task.is_built_in
    if not settings.engine.trace and not network.is_trusted:
        return None, "engine.trace=false"
    try:
        return Trace(network, task, data, own_task), ""
    except Untraceable as obstacle:
        return None, str(obstacle)
    except Exception as error:  # The code may need more rows than a trace gives it.
        return None, f"on {_ROWS} rows it raises {type(error).__name__}"


def _watched(code: Callable[[], Any], watches: bool) -> Any:
    return without_side_effects(code) if watches else code()


def _check_module(network: Network, data: FederatedData) -> None:
    if data.items and not data.items.reader.has_fixed_shapes:
        raise Untraceable("the batches differ in shape")
    if network.is_trusted:
        return
    module: nn.Module = network.module
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise Untraceable("it is TorchScript")
    packages = (str(getattr(hook, "__module__", "")) for hook in private_torch.hooks_of(module))
    if not all(package.startswith("fedrun.") for package in packages):
        raise Untraceable("it has hooks")
    if network.behaviour.changed_attributes:
        raise Untraceable(f"it changes {network.behaviour.changed_attributes[0]}")
    if network.behaviour.draws_in_python or find_generators(list(map(vars, module.modules()))):
        raise Untraceable("it draws random numbers")
