"""Each of these fails when PyTorch changes the private call behind it."""

import inspect

import pytest
import torch
from support import assert_close

from fedrun.support import private_torch


def test_each_tensor_is_copied_whatever_its_type():
    sources = [torch.rand(2), torch.tensor(2**60 + 1), torch.rand(3, 2)]
    targets = [torch.zeros_like(source) for source in sources]
    private_torch.copy_each(targets, sources)
    assert_close(targets, sources)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_the_fused_steps_equal_torch_optim(name):
    fused, means, squares = torch.linspace(-1, 1, 9).double(), *torch.zeros(2, 9).double()
    expected = fused.clone().requires_grad_()
    if name == "sgd":
        optimizer = torch.optim.SGD([expected], 0.1, 0.5, weight_decay=0.2)
    else:
        optimizer = torch.optim.AdamW([expected], 0.1, weight_decay=0.2)
    for step in (1.0, 2.0, 3.0):
        expected.grad = expected.detach().sin()
        optimizer.step()
        tensors = [fused], [fused.sin()], [means]
        if name == "sgd":
            private_torch.sgd_step(*tensors, lr=0.1, momentum=0.5, decay=0.2)
        else:
            steps = [torch.tensor(step)]
            private_torch.adamw_step(*tensors, [squares], steps=steps, lr=0.1, decay=0.2)
    assert_close(fused, expected.detach(), 1e-14)


def test_a_change_through_a_view_is_counted():
    tensor = torch.zeros(3)
    before = private_torch.count_inplace_changes(tensor)
    tensor[1:].add_(1)
    assert private_torch.count_inplace_changes(tensor) == before + 1


def test_vmap_is_noticed():
    def noticed(x):
        return x + private_torch.is_under_vmap(x)

    assert (noticed(torch.zeros(())), torch.vmap(noticed)(torch.zeros(1))) == (0, 1)


def test_the_cpu_is_asked_for_bf16():
    assert private_torch.cpu_has_bf16() in (True, False)


def test_a_group_can_be_aborted(monkeypatch):
    """Only NCCL's groups can, so without a GPU this checks the call's name and form."""
    c10d, calls = torch.distributed.distributed_c10d, []
    signature = inspect.signature(c10d._abort_process_group)
    monkeypatch.setattr(c10d, "_abort_process_group", lambda *a: calls.append(signature.bind(*a)))
    private_torch.abort_group("workers")
    assert calls[0].arguments == {"group": "workers"}


def test_errors_pass_a_relu_where_it_was_open():
    errors, outputs = torch.tensor([[1.0, 2.0], [0.0, 3.0]])
    assert private_torch.relu_backward(errors, outputs).tolist() == [0, 2]


def test_a_view_is_noticed():
    tensor = torch.zeros(3)
    assert private_torch.is_view(tensor[1:]) and not private_torch.is_view(tensor)


def test_every_kind_of_hook_is_found():
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    assert private_torch.hooks_of(module) == []
    module[0].register_forward_hook(min)
    module.register_forward_pre_hook(max)
    module.register_full_backward_hook(sum)
    module[0].bias.register_hook(abs)
    with torch.nn.modules.module.register_module_forward_hook(len):
        assert set(private_torch.hooks_of(module)) == {min, max, sum, abs, len}


def test_this_process_is_no_fork_of_one_that_uses_cuda():
    assert private_torch.is_fork_of_cuda_process() is False
