"""The simulated GPU keeps CUDA's rules. Those that are safe to break run on a real card too."""

import pytest
import torch

pytestmark = pytest.mark.cuda


def ones(*shape):
    return torch.ones(shape, device="cuda")


@pytest.mark.parametrize(
    "mix_up",
    [
        lambda: ones(3) + torch.ones(3),
        lambda: ones(3) * torch.ones(1),
        lambda: torch.ones(()).add_(ones()),
        lambda: torch.cat([ones(3), torch.ones(3)]),
        lambda: torch.stack([ones(), torch.ones(())]),
        lambda: torch.ones(3)[ones(2).long()],
        lambda: ones(3).index_select(0, torch.tensor([0])),
        lambda: ones(3).normal_(generator=torch.Generator()),
        lambda: torch.vmap(lambda row: row + torch.ones(3))(ones(2, 3)),
        lambda: ones(3)[1:].numpy(),
    ],
)
def test_it_refuses_to_mix_devices(mix_up):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda"):
        mix_up()


def test_results_lie_where_cuda_puts_them():
    x = ones(3).requires_grad_()
    on_gpu = [
        x * torch.tensor(2.0),
        x[torch.tensor([0, 2])],
        x.new_tensor([1.0]),
        torch.ones(3).to(x),
        torch.zeros_like(torch.ones(3), device=x.device),
        *torch.autograd.grad(x[1:].sum(), x),
    ]
    on_host = [x.cpu(), x.to(torch.ones(1)), torch.ones(3).copy_(x), x.new_ones(1, device="cpu")]
    assert all(tensor.is_cuda for tensor in on_gpu) and all(tensor.is_cpu for tensor in on_host)


def test_it_draws_other_numbers_than_the_cpu():
    def drawn(device):
        torch.manual_seed(0)
        return torch.rand(3, device=device).tolist()

    assert drawn("cuda") == drawn("cuda") != drawn("cpu")


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = function()
    return graph, result


def test_a_graph_runs_only_when_replayed_and_freezes_python_values():
    x, step = ones(2), [1]
    graph, result = captured(lambda: x.add_(step[0]) * 2)
    assert x.tolist() == [1, 1]
    step[0] = 100
    graph.replay()
    graph.replay()
    assert (x.tolist(), result.tolist()) == ([3, 3], [6, 6])


WAITING = [
    lambda x: x.sum().item(),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x[x > 0],
    lambda x: x[[0, 1]],
    lambda x: x.nonzero(),
    lambda x: x.long().bincount(),
    lambda x: torch.ones(3).to(x),
    lambda x: x.copy_(torch.ones(3)),
    lambda x: torch.tensor([1.0], device=x.device),
]


@pytest.mark.parametrize("function", WAITING)
def test_a_wait_is_counted_and_refused_in_a_capture(function, simulated_gpu):
    x = ones(3)
    function(x)
    assert simulated_gpu.waits.total() == 1
    with pytest.raises(RuntimeError, match="capturing"):
        captured(lambda: function(x))


def test_kernels_and_graphs_are_launches_and_views_are_not(simulated_gpu):
    x = ones(4)
    (x.view(2, 2).T[0] + 1).relu()
    assert (simulated_gpu.launches, simulated_gpu.waits.total()) == (3, 0)
    captured(lambda: (x + 1).relu())[0].replay()
    assert simulated_gpu.launches == 4


def test_a_graph_keeps_neither_its_inputs_nor_its_pool_to_itself(simulated_gpu):
    inputs, pool = [ones(2)], torch.cuda.graph_pool_handle()
    first, result = captured(lambda: inputs[0] + 1, pool)
    second, _ = captured(lambda: inputs[0] + 2, pool)
    first.replay()
    second.replay()
    assert result.isnan().all()
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed"):
        first.replay()
