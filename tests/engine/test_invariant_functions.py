"""The CPU's stand-ins for torch's functions: as exact as torch's, and the same for a row in any batch."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from genq_engine.kernels.cpu.invariant import stand_in_for
from tests.support.engines import threads_restored

WIDTH = 1001
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def stand_in(function, *arguments, **options):
    return (stand_in_for(function, arguments) or function)(*arguments, **options)


@threads_restored()
def assert_invariant(function, *tensors):
    torch.set_num_threads(3)
    whole = function(*tensors)
    torch.set_num_threads(1)
    rows = [function(*row) for row in zip(*(tensor.split(1) for tensor in tensors), strict=True)]
    assert torch.equal(whole, torch.cat(rows))


def random_rows(rows, dtype, seed=0):
    return torch.randn(rows, WIDTH, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (torch.sigmoid, {}),
        (torch.Tensor.sigmoid, {}),
        (functional.silu, {}),
        (functional.gelu, {}),
        (functional.gelu, {"approximate": "tanh"}),
        (functional.softplus, {"beta": 2}),
        (functional.mish, {}),
        (torch.rsqrt, {}),
    ],
)
def test_an_elementwise_function(function, options, dtype):
    x = 4 * random_rows(131, dtype)
    x[0, :4] = torch.tensor([-6e4, -100, 100, 6e4])
    x = x.abs() + 0.1 if function is torch.rsqrt else x
    ours = partial(stand_in, function, **options)
    torch.testing.assert_close(ours(x), function(x.double(), **options).to(dtype))
    assert torch.equal(ours(x[:, 1::2]), ours(x)[:, 1::2])
    assert ours(torch.full_like(x, torch.nan)).isnan().all()
    assert ours(x[:0]).shape == (0, WIDTH)
    assert_invariant(ours, x)


@pytest.mark.parametrize("function", [functional.silu, functional.mish])
def test_an_activation_can_overwrite_its_input(function):
    x = random_rows(2, torch.float32)
    expected = function(x)
    assert stand_in(function, x, inplace=True) is x
    torch.testing.assert_close(x, expected)


def test_a_complex_product():
    a, b = random_rows(131, torch.complex64), random_rows(131, torch.complex64, seed=1)
    torch.testing.assert_close(stand_in(torch.Tensor.mul, a, b), a * b)
    assert_invariant(partial(stand_in, torch.Tensor.mul), a, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("outputs", [1, 37])
def test_a_linear_layer_with_an_unpacked_weight(outputs, dtype):
    x, weight = random_rows(35, dtype), random_rows(outputs, dtype, seed=1) / 32
    bias = torch.arange(outputs, dtype=dtype)
    expected = functional.linear(x.double(), weight.double(), bias.double()).to(dtype)
    torch.testing.assert_close(stand_in(functional.linear, x[None], weight, bias), expected[None])
    assert_invariant(lambda rows: stand_in(functional.linear, rows, weight), x)
    with pytest.raises(ValueError, match="takes 1001 inputs, not 1000"):
        stand_in(functional.linear, x[:, 1:], weight)
