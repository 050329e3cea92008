"""Decide from sizes alone whether a run takes the compiled path. No timing does, so runs repeat."""

from torch import nn

from fedrun.engine.compiled.program import can_compile
from fedrun.engine.network.chain import Chain, Convolution, Dropout
from fedrun.engine.network.layers import COUNTER_SEGMENTS, SEGMENT_SIZE
from fedrun.engine.network.network import Network

# Above these sizes, PyTorch's own kernels are as fast.
_MAX_BATCH_SIZE, _MAX_WEIGHTS, _MAX_CONVOLUTION_WEIGHTS = 256, 4e6, 1e5
# A round with less of both is over in a few milliseconds, and does not repay loading the kernels.
_LEAST_FLOPS, _LEAST_STEPS = 5e8, 100


def is_worth_loading(flops_per_round: float, steps_per_client: float) -> bool:
    return flops_per_round >= _LEAST_FLOPS or steps_per_client >= _LEAST_STEPS


def why_not_compiled(network: Network, chain: Chain | None, batch_size: int) -> str:
    """Return an empty text if the kernels can run this network, and are faster than PyTorch."""
    if network.inputs.device.type != "cpu" or network.bf16:
        return "the kernels are for a CPU, in fp32 or fp64"
    if not (chain and can_compile(chain) and _ends_in_head(chain, network)):
        return "the model is no chain of dense layers, convolutions, ReLU, pooling and dropout"
    convolutions = [layer.weight for layer in chain.layers if isinstance(layer, Convolution)]
    largest = max((network.module.get_parameter(name).numel() for name in convolutions), default=0)
    dropouts = sum(isinstance(layer, Dropout) for layer in chain.layers)
    is_large = network.layout.size > _MAX_WEIGHTS or largest > _MAX_CONVOLUTION_WEIGHTS
    if is_large or dropouts >= COUNTER_SEGMENTS:
        return "the model is too large"
    # Each dropout gets one segment of the counter. That is 2²⁴ values, which is also as far as a
    # float32 can count the positions that pooling keeps.
    values = batch_size * max(network.cost.largest_activation, chain.input_size)
    if batch_size > _MAX_BATCH_SIZE or values > SEGMENT_SIZE:
        return "a batch is too large"
    return ""


def _ends_in_head(chain: Chain, network: Network) -> bool:
    """Return whether the last layer gets the head's inputs, which are a batch's `features`."""
    head = network.module.get_submodule(network.head)
    is_plain = type(head).forward is nn.Linear.forward or len(chain.layers) == 1
    return is_plain and chain.weighted[-1].weight.rpartition(".")[0] == network.head
