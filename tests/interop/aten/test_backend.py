"""`torch.compile(backend="tracejit")` against eager PyTorch. They are few, since Dynamo takes a second for each."""

import contextlib
import copy

import pytest

import tracejit
from tests.support import interpreting

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(model, **options):
    return torch.compile(model, backend="tracejit", options={"strict": True}, fullgraph=True, **options)


def assert_trains_alike(model, *batches, context=contextlib.nullcontext, tolerance=1e-4, **options):
    """Each step's output and gradients, and the parameters and buffers after it, are eager PyTorch's."""
    twin, histories = copy.deepcopy(model), []
    for module, function in (model, compiled(model, **options)), (twin, twin):
        torch.manual_seed(1)
        optimiser, history = torch.optim.SGD(module.parameters(), lr=0.1), []
        for x in batches:
            optimiser.zero_grad()
            with context():
                y = function(x)
            y.float().sin().mean().backward()
            optimiser.step()
            history.append(copy.deepcopy([y.detach(), [p.grad for p in module.parameters()], module.state_dict()]))
            history.append(torch.tensor(y.stride()))
        histories.append(history)
    torch.testing.assert_close(*histories, rtol=tolerance, atol=tolerance)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.mix = nn.Embedding(11, 16, padding_idx=0), nn.LayerNorm(16), nn.Linear(16, 32)

    def forward(self, tokens):
        q, k, v = self.mix(self.norm(self.words(tokens))).unflatten(-1, (4, 8)).transpose(1, 2).split([2, 1, 1], 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return functional.gelu(mixed.transpose(1, 2).flatten(2)).log_softmax(-1)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_a_convolutional_network_trains_with_its_statistics_and_its_dropout(layout):
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3)
    placed = {"memory_format": getattr(torch, layout)}
    with interpreting() if layout == "channels_last" else contextlib.nullcontext():
        assert_trains_alike(nn.Sequential(*layers).to(**placed), *[x.to(**placed) for x in torch.randn(2, 2, 3, 6, 6)])


def test_a_transformer_trains_on_changing_sizes():
    with interpreting():
        batches = [torch.randint(11, shape) for shape in [(2, 5), (3, 7), (4, 3)]]
        assert_trains_alike(Block(), *batches, dynamic=True)


def test_autocast_gives_its_dtypes():
    model, context = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 4)), lambda: torch.autocast("cpu")
    assert_trains_alike(model, torch.randn(5, 8), context=context, tolerance=2e-2)


def test_parameters_never_go_stale():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    function = compiled(model)
    with torch.no_grad():
        for change in (
            lambda: model.weight.data.mul_(2),
            lambda: setattr(model.bias, "data", torch.ones(2)),
            lambda: model.load_state_dict(nn.Linear(3, 2).state_dict(), assign=True),
        ):
            function(x)
            change()
            torch.testing.assert_close(function(x), model(x))


def test_writes_and_views_reach_the_callers_tensors():
    def function(x):
        x[1:] += x[:-1].clone()
        return x[:2], (y := x * 2), y.view(2, 2)

    head, y, square = compiled(function)(x := torch.arange(4.0))
    head += 10
    square += 1
    assert (x.tolist(), y.tolist()) == ([10, 11, 3, 5], [1, 3, 7, 11])


def test_an_operator_that_is_lacking_runs_in_pytorch_with_one_warning():
    def function(x):
        return torch.special.i0(torch.special.i0(x * 2) / 9) + 1

    x, lenient = torch.rand(5), torch.compile(function, backend="tracejit")
    with pytest.warns(tracejit.FallbackWarning, match="aten.i0") as caught, interpreting():
        for each in x, x / 2:
            torch.testing.assert_close(lenient(each), function(each))
    assert [each.category for each in caught].count(tracejit.FallbackWarning) == 1
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"aten\.i0\.default cannot be compiled"):
        compiled(function)(x)


def test_an_index_out_of_range_is_an_error():
    table = nn.Embedding(4, 2).requires_grad_(False)
    lookup = compiled(lambda words: table(words) + 1)
    lookup(torch.tensor([0, 3]))
    for index in 4, -1:
        with pytest.raises(IndexError, match=r"^test_backend.py:\d+ .*table.words.*: node `embedding`"):
            lookup(torch.tensor([0, index]))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match=r"strict and precision, not .'fast'"):
        torch.compile(lambda x: x + 1, backend="tracejit", options={"fast": True})(torch.ones(1))


def test_compiling_a_module_points_to_the_back_end():
    with pytest.raises(TypeError, match=r'torch.compile.*backend="tracejit"'):
        tracejit.compile(nn.ReLU())
