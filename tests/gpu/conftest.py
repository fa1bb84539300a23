import pytest
import torch

from tests.gpu.backends import Interpreter, RealCard


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]


@pytest.fixture(
    params=[
        pytest.param(Interpreter, id="interpreter", marks=pytest.mark.triton),
        pytest.param(RealCard, id="card", marks=pytest.mark.cuda),
    ]
)
def gpu(request):
    """The same test runs in Triton's interpreter and on a card."""
    torch.manual_seed(0)
    with request.param.open() as backend:
        yield backend
