import pytest
import torch
from torch import nn

from ppap_framework.priors import winograd


def run_layer(layer, shape):
    """The output, the gradients of the input and the weight, and whether Winograd's algorithm was used."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator).to(memory_format=torch.channels_last).requires_grad_()
    layer.zero_grad()
    output = layer(x)
    used_winograd = "_ConvolutionBackward" in output.grad_fn.name()
    output.mul_(2).backward(torch.randn(output.shape, generator=generator))
    return (output, x.grad, layer.weight.grad), used_winograd


@pytest.mark.parametrize(
    ("options", "shape", "frozen", "is_supported"),
    [
        ({}, (7, 32, 16, 24), True, True),
        ({"bias": False}, (1, 32, 64, 32), True, True),
        ({}, (7, 32, 16, 24), False, False),
        ({}, (7, 32, 18, 24), True, False),
        ({"stride": 2}, (7, 32, 16, 24), True, False),
        ({"dilation": 2}, (7, 32, 16, 24), True, False),
        ({"padding_mode": "circular"}, (7, 32, 16, 24), True, False),
    ],
)
def test_outputs_and_gradients_are_torchs_own(options, shape, frozen, is_supported):
    layer = nn.Conv2d(32, 48, 3, padding=1, **options).requires_grad_(not frozen)
    expected, _ = run_layer(layer, shape)
    with winograd.Winograd():
        actual, used_winograd = run_layer(layer, shape)
    assert used_winograd == is_supported
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_half_precision_is_not_intercepted():
    layer = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    with winograd.Winograd(), torch.autocast("cpu"):
        (output, _, _), used_winograd = run_layer(layer, (4, 32, 16, 16))
    assert output.dtype == torch.bfloat16 and not used_winograd


def test_a_compiled_network_keeps_one_graph():
    layer = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    compiled = torch.compile(nn.Sequential(layer), backend="eager", fullgraph=True)
    x = torch.randn(4, 32, 16, 16).to(memory_format=torch.channels_last)
    with winograd.Winograd():
        actual = compiled(x)
    torch.testing.assert_close(actual, layer(x), atol=1e-4, rtol=1e-4)
