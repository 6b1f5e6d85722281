"""ATen's operators in their rarer forms, against eager PyTorch. Many share a graph, since each graph costs a second."""

import pytest

import tracejit
from tests.support import interpreting

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def assert_agrees(function, *arguments, strict=True, **options):
    """Its results are eager PyTorch's, and so is the gradient of their sum in any argument that requires one."""
    torch.compiler.reset()
    compiled, found = (
        torch.compile(function, backend="tracejit", options={"strict": strict}, fullgraph=True, **options),
        [],
    )
    for each in compiled, function:
        with interpreting():
            found.append(results := [*each(*arguments)])
            if wanted := [x for x in arguments if x.requires_grad]:
                results += torch.autograd.grad(sum(y.sin().sum() for y in results if y.requires_grad), wanted)
    torch.testing.assert_close(*found)


def waves(*shape):
    return torch.arange(torch.Size(shape).numel()).sin().reshape(shape).requires_grad_()


def test_writes_to_diagonals():
    def function(x):
        (y := x + 1).diagonal(1, 2, 0).mul_(2)
        return y, (x[0] * 2).fill_diagonal_(3), x.diagonal(-1, 1, 2)

    assert_agrees(function, waves(2, 3, 4))


def test_scalars_and_factors_that_are_rounded():
    def function(x, whole):
        counts = [torch.arange(-0.9, 2.1, 2.0, dtype=dtype) for dtype in (torch.int32, torch.float32)]
        return x.logsumexp(0, keepdim=True), torch.addmv(whole[0], whole, whole[1], beta=2.5, alpha=1.5), *counts

    assert_agrees(function, waves(), torch.tensor([[1, 2], [3, 4]]))


def test_replicated_edges_have_a_gradient():
    def function(x):
        return [functional.pad(x, sides, "replicate") for sides in [(2, 1), (-1, 2, 1, 0)]] + [x.sgn() * x]

    assert_agrees(function, waves(2, 3, 4))


def test_a_mean_over_dynamic_sizes_has_a_gradient():
    assert_agrees(lambda x: [functional.group_norm(x, 2)], waves(3, 4, 5), dynamic=True)


def test_an_optimisers_operators_on_lists():
    def function(a, b, c):
        squares = torch._foreach_addcmul([a, b], [a, b], torch._foreach_mul([a, b], c), 0.1)
        return *torch._foreach_add(squares, [a, b], alpha=2), *torch._foreach_norm([a, b], 1), a.addcmul(a, a, value=2)

    assert_agrees(function, waves(3).detach(), waves(2, 2).detach().double(), torch.tensor(0.5))


def test_a_warning_names_the_dtype_that_is_lacking():
    with pytest.warns(tracejit.FallbackWarning, match="aten.mul.Tensor on torch.complex64 cannot"):
        assert_agrees(lambda x: [x * 2], torch.tensor([1j]), strict=False)


def test_forms_that_we_lack_of_operators_that_we_have_are_left_to_pytorch():
    def function(x):
        return functional.conv2d(x, x), functional.avg_pool2d(x, 2), x.gather(0, x[0, 0, :0])

    with pytest.warns(tracejit.FallbackWarning):
        assert_agrees(function, torch.arange(4).reshape(1, 1, 2, 2), strict=False)


def test_a_tensor_with_gaps_keeps_its_strides_for_whatever_reads_by_them():
    @torch.library.custom_op("tracejit_tests::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    def function(x):
        x[0] *= 2
        corner = x.as_strided((2, 2), (4, 1)) + 0
        bump(x[1])
        return corner, x + 0

    torch.compiler.reset()
    with pytest.warns(tracejit.FallbackWarning), interpreting():
        found = torch.compile(function, backend="tracejit")(torch.arange(4, 12).reshape(2, 4)[:, :2])
    assert [x.tolist() for x in found] == [[[8, 10], [8, 9]], [[8, 10], [9, 10]]]
