from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_close, refused, settings_of, slow, uneven

from fedrun.models.kernels import winograd
from fedrun.models.kernels.patch_conv import SmallMapConv
from fedrun.models.resnet import VmapBatchNorm
from fedrun.parts import build


def build_model(name, shape, outputs):
    choice = settings_of(f"model={name}").model
    return build.call(choice, input_shape=shape, outputs=outputs, token_spec=None)


@pytest.mark.parametrize(
    ("name", "shape", "outputs", "count"),
    [
        ("cnn", (1, 28, 28), 62, 1_206_590),
        ("cnn", (3, 32, 32), 10, 1_626_442),
        ("resnet18", (3, 24, 24), 100, 11_227_812),
        ("resnet18_tff", (3, 24, 24), 100, 11_227_812),
        ("resnet56", (3, 32, 32), 10, 855_770),
    ],
)
def test_parameter_counts(name, shape, outputs, count):
    model = build_model(name, shape, outputs)
    saved = model.state_dict()
    assert sum(saved[key].numel() for key, _ in model.named_parameters()) == count
    assert model(torch.zeros(2, *shape)).shape == (2, outputs)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", ["lstm", "transformer", "mlp", "lenet", "cnn", "unet", slow("resnet18")]
)
def test_a_model_that_is_traced_on_two_rows_takes_six(name):
    shape = (5, 3) if name in ("lstm", "transformer") else (3, 16, 16)
    model = build_model(name, shape, 4).eval()
    x = torch.randn(6, *shape)
    assert_close(torch.jit.trace(model, x[:2], check_trace=False)(x), model(x), 1e-5)


@pytest.mark.parametrize("size", [(24, 24), *map(slow, [(32, 32), (8, 8), (40, 70)])])
def test_resnet18_without_its_dead_taps_equals_torchvisions(size):
    torch.manual_seed(0)
    model = build_model("resnet18", (3, *size), 7).double()
    reference = torchvision.models.resnet18(
        num_classes=7, norm_layer=partial(torch.nn.GroupNorm, 2)
    ).double()
    x = torch.randn(2, 3, *size).double()
    model.load_state_dict(reference.state_dict())
    assert_close(model(x), reference(x), 1e-10)

    for module in (model, reference):
        module(x).square().sum().backward()
        with torch.no_grad():
            for parameter in module.parameters():
                parameter -= 1e-3 * parameter.grad
    after = reference(x)
    reference.load_state_dict(model.state_dict())
    assert_close(reference(x), after, 1e-9)


def test_resnet18_trains_only_its_live_weights_and_starts_as_the_identity():
    model = build_model("resnet18", (3, 24, 24), 100)
    assert sum(parameter.numel() for parameter in model.parameters()) == 4_281_636 - 640
    assert not model.layer3[1].bn2.weight.any()
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.05)


def test_resnet18_tff_keeps_a_6x6_map_and_spares_its_norms():
    model = build_model("resnet18_tff", (3, 24, 24), 100)
    shapes = []
    model.head.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    model(torch.zeros(1, 3, 24, 24))
    norms = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.GroupNorm)]
    assert shapes == [(1, 512, 6, 6)]
    assert model.no_weight_decay() == {
        f"{name}.{part}" for name in norms for part in ("weight", "bias")
    }


@pytest.mark.parametrize("size", [(30, 30), (26, 18), (7, 9)])
def test_winograd_equals_convolution_and_pooling(size):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(5, 6, 3).double(), torch.randn(3, 5, *size).double().requires_grad_()
    outputs = winograd.convolve_and_pool(x, conv), F.max_pool2d(conv(x), 2)
    assert_close(*outputs, 1e-12)
    fast, plain = (torch.autograd.grad(y.sin().sum(), [x, *conv.parameters()]) for y in outputs)
    assert_close(fast, plain, 1e-10)


@pytest.mark.parametrize(("count", "side"), [(64, 4), (16, 8), (8, 12)])
def test_each_form_of_a_small_maps_convolution_equals_torchs(count, side):
    torch.manual_seed(0)
    conv = SmallMapConv(64, 5, 3, padding=1, bias=False).double()
    x = torch.randn(count, 64, side, side).double().requires_grad_()
    forms = F.conv2d(x, conv.weight, padding=1), conv(x), torch.vmap(conv)(x[None])[0]
    plain, *others = ([y, *torch.autograd.grad(y.sin().sum(), [x, conv.weight])] for y in forms)
    for result in others:
        assert "Convolution" not in result[0].grad_fn.name()
        assert_close(result, plain, 1e-10)


def test_a_model_that_does_not_fit_is_reported_before_training(capsys):
    assert "needs images" in refused(f"{uneven()} model=resnet18", capsys)
    assert "channels first" in refused(f"{uneven(shape=(8, 8, 3))} model=cnn", capsys)
    assert "[3, 1, 8, 8] fails" in refused("model=custom model._target_=toys.too_narrow", capsys)
    assert "need [3, 10]" in refused("model=custom model._target_=toys.too_few_outputs", capsys)


def test_batched_clients_of_resnet18_scatter_nothing():
    """To scatter deterministically, a GPU has to sort."""
    batched = torch.vmap(build_model("resnet18", (3, 24, 24), 10))
    with torch.profiler.profile() as profile:
        batched(torch.randn(2, 2, 3, 24, 24)).sum().backward()
    operations = {event.key for event in profile.key_averages()}
    assert "aten::bmm" in operations
    assert not operations & {"aten::scatter_add", "aten::index_add", "aten::index_add_"}


def test_logit_is_refused_for_tags(capsys):
    assert "only for multiclass" in refused(
        "data=custom data._target_=toys.tagged model=logit", capsys
    )


def test_batched_batch_norm_takes_bf16_as_the_plain_layer_does():
    x = torch.randn(2, 4, 8, 3, 3).bfloat16()
    layer = VmapBatchNorm(8)
    buffers = {name: torch.stack([value, value]) for name, value in layer.named_buffers()}
    batched = torch.vmap(lambda named, x: torch.func.functional_call(layer, named, x))(buffers, x)
    for client in range(2):
        plain = torch.nn.BatchNorm2d(8)
        torch.testing.assert_close(batched[client], plain(x[client]))
        torch.testing.assert_close(buffers["running_var"][client], plain.running_var)
