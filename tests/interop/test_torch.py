"""PyTorch's tensors as arguments, and `to_torch`."""

import copy
import io
import pickle
import weakref
from collections import namedtuple

import numpy as np
import pytest

import tracejit
from tests.support import assert_same, has_real_gpu, interpreting, normal, strict
from tracejit import nn, optim, to_torch

torch = pytest.importorskip("torch")

Pair = namedtuple("Pair", "first second")


@pytest.fixture
def interpreted():
    with interpreting():
        yield


def leaf(*shape, dtype=np.float64, seed=0):
    return torch.from_numpy(normal(*shape, dtype=dtype, seed=seed)).requires_grad_()


def increment(x):
    x += 1
    return x


def write_then_read(a, b):
    a += 1
    return b * 1


def test_every_layout_and_dtype_goes_in(interpreted):
    base, double = torch.arange(24.0).reshape(4, 6), strict(lambda x: x + x)
    complex_ = torch.complex(base, base + 1)
    tensors = [base.T, base[1:, ::2], base[0].expand(3, 6), base[2, 3], base[:0], complex_.conj(), complex_.conj().imag]
    tensors += [base.to(dtype) for dtype in (torch.bool, torch.uint8, torch.int32, torch.float16, torch.complex128)]
    for tensor in tensors:
        assert_same(double(tensor), double.function(tensor.resolve_conj().resolve_neg().numpy()))
    halves = double(base.T.bfloat16())
    assert (halves.dtype.name, halves.astype(float).tolist()) == ("bfloat16", (2 * base.T).tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_lands_in_the_tensor_and_autograd_knows(dtype):
    weights, x = torch.ones(3, dtype=dtype, requires_grad=True), torch.zeros(6, dtype=dtype)
    loss = (weights * x[::2]).sum()
    strict(np.negative)(x)
    loss.backward(retain_graph=True)
    assert type(strict(increment)(x[::2])) is np.ndarray
    assert x.tolist() == [1, 0] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_overlap_between_tensors_and_arrays_compiles(interpreted):
    choices = [lambda a, t: (a, t), lambda a, t: (t, a), lambda a, t: (t[1:], t[:-1]), lambda a, t: (t[::2], a[2:])]
    compiled = strict(write_then_read)
    for choose in choices * 2:
        ours, theirs = np.arange(6.0), np.arange(6.0)
        assert_same(compiled(*choose(ours, torch.from_numpy(ours))), write_then_read(*choose(theirs, theirs)))
        assert_same(ours, theirs)


def test_a_lazy_conjugate_is_never_written_or_stale(interpreted):
    z = torch.tensor([1 + 2j])
    with pytest.raises(ValueError, match="read-only"):
        strict(increment)(z.conj())
    with pytest.warns(tracejit.FallbackWarning), pytest.raises(ValueError, match="resolve_conj"):
        tracejit.compile(write_then_read)(z, z.conj())


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_a_tensor_that_requires_grad_is_refused_unless_grad_is_off(interpreted, monkeypatch, disabled):
    monkeypatch.setenv("TRACEJIT_DISABLE", disabled)
    x, first = leaf(3), tracejit.compile(lambda xs: xs[0] * 2)
    for _ in range(2):
        with pytest.raises(TypeError, match=r"requires grad.*to_torch"):
            first([x])
        with torch.no_grad():
            assert_same(first([x]), normal(3) * 2)


def test_an_optimiser_updates_a_modules_parameters(interpreted):
    parameters = dict(torch.nn.Linear(2, 1).named_parameters())
    before = {name: value.detach().clone() for name, value in parameters.items()}
    with torch.no_grad():
        optim.sgd(parameters, before, rate=0.5)
    assert all(torch.equal(parameters[name], value / 2) for name, value in before.items())


def test_a_tensor_that_numpy_cannot_see_says_why():
    compiled = strict(lambda x: x * 2)
    for tensor, word in [(torch.eye(2).to_sparse(), "Sparse"), (torch.eye(2, device="meta"), "meta")]:
        with pytest.raises(tracejit.TraceError, match=word):
            compiled(tensor)


def block(x, parameters, labels, *, slope, mode):
    h = nn.leaky_relu(nn.conv(x, parameters["w"], parameters["b"], padding=mode), slope).mean(axis=(2, 3))
    return Pair(nn.softmax_cross_entropy(h, labels).mean(), {"h": h, "best": h.argmax(1), "mode": mode, "n": len(h)})


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_values_and_gradients_match_pytorchs_own(place):
    if place == "cuda" and not (torch.cuda.is_available() and has_real_gpu()):
        pytest.skip("needs PyTorch on a GPU")
    x, w, b = (leaf(*shape).detach().to(place).requires_grad_() for shape in [(2, 3, 5, 5), (4, 3, 3, 3), (4,)])
    labels, functional = torch.tensor([1, 3], device=place), torch.nn.functional
    loss, more = to_torch(block)(x, {"w": w, "b": b}, labels, slope=0.1, mode="same")
    h = functional.leaky_relu(functional.conv2d(x, w, b, padding=1), 0.1).mean((2, 3))
    expected = functional.cross_entropy(h, labels)
    torch.testing.assert_close((loss, more["h"], more["best"]), (expected, h, h.argmax(1)))
    assert (more["mode"], more["n"], more["best"].requires_grad) == ("same", 2, False)
    ours, theirs = (torch.autograd.grad(a + b.square().sum(), (x, w)) for a, b in [(loss, more["h"]), (expected, h)])
    torch.testing.assert_close(ours, theirs)


GRADCHECKS = {
    "several results": (lambda a, b: (np.tanh(a @ b), a.sum(), float(b[0, 0]) * 2), lambda: (leaf(2, 3), leaf(3, 2))),
    "views of arguments": (lambda a: (a, a[::-1], a.T, a), lambda: (leaf(2, 3),)),
    "an unused argument and a constant": (lambda a, b: (a * a, np.ones(2)), lambda: (leaf(2), leaf(3))),
    "one tensor twice": (lambda a, b: a * np.sin(b), lambda: (leaf(3),) * 2),
    "no axes": (lambda a, n: a**n, lambda: (leaf(), 3)),
    "indices": (lambda a, i, s: a[i] * s, lambda: (leaf(4), torch.tensor([0, 0, 3]), normal(3))),
    "a branch": (lambda a: a * a if a.sum() > 0 else -a, lambda: (leaf(3),)),
    "complex": (lambda z, a: (z * z * a, np.abs(z), np.conj(z).sum()), lambda: (leaf(3) * (1 + 2j) + 1j, leaf(3))),
    "a batch": (tracejit.vmap(np.dot), lambda: (leaf(2, 3), leaf(2, 3, seed=1))),
    "a scan": (lambda h, xs: tracejit.scan(lambda h, x: (np.tanh(h * x), h), h, xs), lambda: (leaf(2), leaf(3, 2))),
    "a gradient": (tracejit.grad(lambda a: np.sin(a).prod()), lambda: (leaf(3),)),
}


@pytest.mark.parametrize("name", GRADCHECKS)
def test_gradcheck(interpreted, name):
    function, arguments = GRADCHECKS[name]
    assert torch.autograd.gradcheck(to_torch(function), arguments())


def layer(x, w, gain):
    """A dense layer."""
    return np.tanh(x @ w) * gain


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.w, self.function = torch.nn.Parameter(leaf(3, 2).detach()), function

    def forward(self, x, gain):
        return self.function(x, self.w, gain)


def test_a_module_trains_as_pytorchs_does_with_one_trace():
    ours, theirs = Net(to_torch(layer)), Net(lambda x, w, gain: torch.tanh(x @ w) * gain)
    for net in (ours, theirs):
        optimiser = torch.optim.Adam(net.parameters(), lr=0.1)
        for step in range(5):
            optimiser.zero_grad()
            net(torch.from_numpy(normal(4, 3, seed=step)), 1 + step / 10).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(ours.w, theirs.w)
    assert [program.cache_info()[:2] for program in (ours.function._forward, ours.function._backward)] == [(4, 1)] * 2
    assert (ours.function.__name__, ours.function.__doc__) == ("layer", "A dense layer.")

    torch.save(ours, file := io.BytesIO())
    x = torch.from_numpy(normal(4, 3))
    for twin in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        with torch.no_grad():
            torch.testing.assert_close(result := twin(x, 2.0), theirs(x, 2.0))
        assert not result.requires_grad


@to_torch
def square(x):
    return x * x


class Scale:
    factor = 3.0

    @to_torch
    def apply(self, x):
        return x * self.factor


def test_it_decorates_functions_and_methods(interpreted):
    assert pickle.loads(pickle.dumps(square)) is square
    assert torch.autograd.grad(Scale().apply(x := leaf(2)).sum(), x)[0].tolist() == [3, 3]


def test_options_of_a_compiled_function_stand(cuda):
    wrapped = to_torch(tracejit.compile(np.exp, device=cuda, precision="highest"))
    x = leaf(3)
    torch.testing.assert_close(torch.autograd.grad(wrapped(x).sum(), x)[0], x.detach().exp())
    assert {(p.options.device, p.precision) for p in (wrapped._forward, wrapped._backward)} == {(cuda, "highest")}


def test_bfloat16(interpreted):
    x = torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True)
    square(x).mul_(2).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.bfloat16, [6, -8])


def test_an_input_that_changes_before_the_backward_pass_is_detected(interpreted):
    result = square(x := leaf(3) * 1)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_results_share_no_memory():
    x = leaf(3)
    first, second, same = to_torch(lambda x: (y := np.exp(x), y, x))(x)
    first.mul_(0), same.mul_(0)
    torch.testing.assert_close(torch.autograd.grad(second.sum(), x)[0], torch.from_numpy(np.exp(normal(3))))
    with torch.no_grad():
        for view in to_torch(lambda x: (x, x[::-1], x[1:]))(x):
            view.zero_()
    assert_same(x.detach().numpy(), normal(3))


def test_state_and_draws_happen_once_a_call(interpreted):
    def noisy(x, count, log, rng):
        count += 1
        log.append("called")
        return nn.dropout(x, rng=rng)

    x, count, log, rng, wrapped = leaf(50), torch.zeros(()), [], np.random.default_rng(0), to_torch(noisy)
    results = [wrapped(x, count, log, rng) for _ in range(2)]
    sum(results).sum().backward()
    assert (count.item(), log) == (2, ["called"] * 2)
    assert not torch.equal(*results)
    torch.testing.assert_close(x.grad, sum(results).detach() / x.detach())


def test_residuals_are_freed_by_the_backward_pass(interpreted):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(weakref.ref(t)) or t, lambda t: t):
        result = square(leaf(3) * 1).sum()
    assert len(saved) > 1 and saved[-2]() is not None
    result.backward()
    assert saved[-2]() is None


def test_what_it_cannot_do_is_an_error(interpreted):
    x, hidden = leaf(3), leaf(3)
    (gradient,) = torch.autograd.grad(square(x).sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, 2 * x)
    with pytest.raises(RuntimeError, match="only once"):
        (gradient.sum() + x.sum()).backward()
    for argument in (x, x.detach()):
        with pytest.raises(TypeError, match="pass the tensor as an argument"):
            to_torch(lambda x: x * hidden)(argument)
    with pytest.raises(tracejit.TraceError, match=r"x \+= 1.*requires grad"):
        to_torch(increment)(x)
    assert_same(x.detach().numpy(), normal(3))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(square)(torch.ones(2, 2))
    with pytest.raises(TypeError, match="takes a function"):
        to_torch(3)


def test_autograd_is_told_of_a_write_in_a_fallback_and_not_of_one_that_a_benchmark_undoes():
    def doubling(written, read):
        written *= read

    weight, written, read = torch.ones(2, requires_grad=True), torch.ones(2), torch.full((2,), 2.0)
    loss = (weight * written * read).sum()
    assert tracejit.benchmark(doubling, written, read).agrees
    loss.backward(retain_graph=True)
    with pytest.warns(tracejit.FallbackWarning):
        tracejit.compile(lambda written, read: (written.base, doubling(written, read)))(written, read)
    assert read._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
