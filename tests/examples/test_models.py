"""The example models: their published shapes, and small versions of them against the graph interpreter."""

import copy
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.support import ROOT, interpreting, strict

sys.path.insert(0, str(ROOT / "examples"))

from models import MODELS, darknet, densenet, inception, resnet
from models.layers import Creator, Layers, Model

import tracejit
from benchmarks import agreement
from tracejit import optim


def small(name, input_shape, **options):
    """No convolution has more than five filters, so that most layers share their compiled kernels."""
    network = MODELS[name].network

    def narrowed(net, x):
        conv = net.conv
        net.conv = lambda x, channels, *arguments, **keywords: conv(x, min(channels, 5), *arguments, **keywords)
        return network(net, x, **options)

    return replace(MODELS[name], network=narrowed, input_shape=input_shape)


SMALL = {
    "darknet19": small("darknet19", (3, 32, 32)),
    "yolov2": small("yolov2", (3, 32, 32)),
    "dense_encoder": small("dense_encoder", (1, 8, 10), depth=2, blocks=1, growth=3, dropout=0.2),
    "vgg16": small("vgg16", (3, 32, 32), width=16),
    "inception_v4": small("inception_v4", (3, 75, 75), classes=7, repeats=(1, 1, 1)),
    "resnet50": small("resnet50", (3, 38, 38), width=4),
    "resnet152": small("resnet152", (3, 38, 38), width=4),
    "autoencoder": MODELS["autoencoder"],
}


class Shapes(Creator):
    """Notes what each convolution reads, and draws no weights."""

    def __init__(self):
        super().__init__()
        self.inputs = []

    def array(self, arrays, name, shape, fill=None):
        arrays[name] = np.broadcast_to(np.float32(0), shape)
        return arrays[name]

    def conv(self, x, *arguments, **options):
        self.inputs.append(x.shape[1:])
        return super().conv(x, *arguments, **options)


def no_examples(*shape):
    return np.zeros((0, *shape), np.float32)


def walk(name):
    """The pass through a model at its published size, and the shape of one output."""
    net, model = Shapes(), MODELS[name]
    return net, model.network(net, no_examples(*model.input_shape)).shape[1:]


def test_darknet_has_its_published_weights_and_sides():
    net = Shapes()
    stages = darknet.trunk(net, no_examples(3, 416, 416))
    kernels = [array for array in net.parameters.values() if array.ndim == 4]
    assert (len(kernels), sum(kernel.size for kernel in kernels)) == (18, 19_802_976)
    assert [net.inputs[after][1:] for after in (2, 5, 8, 13)] == [(104, 104), (52, 52), (26, 26), (13, 13)]
    assert [stage.shape[1:] for stage in stages[-2:]] == [(512, 26, 26), (1024, 13, 13)]
    assert walk("darknet19")[1] == (1000,)


def test_yolo_joins_all_of_the_fine_maps():
    net, output = walk("yolov2")
    assert net.inputs[-2:] == [(2048 + 1024, 13, 13), (1024, 13, 13)]
    assert output == (5 * (5 + 20), 13, 13)
    with pytest.raises(ValueError, match=r"multiples of 32.*\(0, 3, 416, 400\)"):
        darknet.yolov2(net, no_examples(3, 416, 400))


def test_dense_encoder_shapes():
    net, output = walk("dense_encoder")
    assert [net.inputs[number] for number in (1, 4, 5, 8)] == [(8, 14, 14), (44, 14, 14), (22, 7, 7), (58, 7, 7)]
    assert net.parameters["norm0.weight"].shape == (8, 14, 14)
    assert output == (29 * 4 * 4,) == (464,)
    assert densenet.dense_encoder(Shapes(), no_examples(1, 28, 28), keep_vertical=True).shape == (0, 29 * 28 * 4)


def test_vgg_shapes():
    net, output = walk("vgg16")
    assert (len(net.inputs), net.parameters["dense0.weight"].shape, output) == (13, (4096, 25088), (10,))


def test_inception_shapes():
    x = no_examples(*MODELS["inception_v4"].input_shape)
    for block, channels, side in [
        (inception.stem_1, 160, 73),
        (inception.stem_2, 192, 71),
        (inception.stem_3, 384, 35),
        (inception.block_a, 384, 35),
        (inception.reduction_a, 1024, 17),
        (inception.block_b, 1024, 17),
        (inception.reduction_b, 1536, 8),
        (inception.block_c, 1536, 8),
    ]:
        x = block(Shapes(), x)
        assert x.shape[1:] == (channels, side, side)
    net, output = walk("inception_v4")
    assert (len(net.inputs), output) == (11 + 4 * 7 + 4 + 7 * 10 + 6 + 3 * 10, (1000,))


@pytest.mark.parametrize("depth", [50, 152])
def test_resnet_shapes(depth):
    net, output = walk(f"resnet{depth}")
    assert list(dict.fromkeys(shape[1] for shape in net.inputs)) == [230, 55, 28, 14, 7]
    assert len(net.inputs) == depth - 1 + 4  # less the dense layer, and with the four projections
    assert (net.parameters["dense0.weight"].shape, output) == ((50, 2048), (6,))
    assert resnet.trunk(net, no_examples(3, 230, 230), depth, 64, padded=False).shape == (0, 2048, 7, 7)


def test_parameters_follow_the_seed():
    first, again, other = (MODELS["autoencoder"].initialise(seed)[0] for seed in (1, 1, 2))
    assert {array.dtype for array in first.values()} == {np.dtype(np.float32)}
    np.testing.assert_equal(first, again)
    assert not np.allclose(first["tied0.weight"], other["tied0.weight"])


def test_wrong_arrays_are_named():
    model = MODELS["dense_encoder"]
    with pytest.raises(ValueError, match=r"'norm0.weight' of shape \(8, 16, 16\), but it has shape \(8, 14, 14\)"):
        model.forward(*model.initialise(), no_examples(1, 32, 32))
    with pytest.raises(ValueError, match=r"'conv0.weight' .* there is none"):
        model.forward({}, {}, no_examples(1, 28, 28))


def test_perceptron_is_three_dense_layers():
    parameters, _ = Model(densenet.perceptron, (5,)).initialise()
    x = expected = np.random.default_rng(0).standard_normal((3, 5))
    for layer in range(3):
        expected = np.maximum(expected, 0.01 * expected) if layer else expected
        expected = expected @ parameters[f"dense{layer}.weight"].T
    np.testing.assert_allclose(strict(lambda x: densenet.perceptron(Layers(parameters, {}), x))(x), expected)


def arrays_of(model, dtype):
    rng = np.random.default_rng(0)
    parameters, statistics = (agreement.cast(agreement.perturbed(arrays, rng), dtype) for arrays in model.initialise())
    x, targets = model.random_batch(3)
    return parameters, statistics, x.astype(dtype), targets if model.classifier else targets.astype(dtype)


def assert_close(actual, expected, tolerance):
    """Against the largest element of all, since the gradient of a bias that batch norm cancels is pure rounding."""
    largest = max(np.abs(array).max() for array in expected.values())
    assert 0 < largest < np.inf
    assert [name for name in expected if not np.abs(actual[name] - expected[name]).max() <= tolerance * largest] == []


def check_inference(model, device):
    parameters, statistics, x, _ = arrays_of(model, "float32")
    with interpreting():
        expected = strict(model.forward)(parameters, statistics, x.astype(np.float64))
    actual = strict(model.forward, device)(*tracejit.freeze((parameters, statistics)), x)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    assert_close({"output": actual}, {"output": expected}, 1e-4)


def check_training(model, device):
    """In float64, because with so few values to a channel batch norm amplifies float32's rounding without limit."""

    def step(parameters, statistics, x, targets, rng):
        loss, gradients = tracejit.value_and_grad(model.loss)(parameters, statistics, x, targets, rng)
        optim.sgd(parameters, gradients, rate=1)
        return {"loss": loss}

    ours = arrays_of(model, "float64")
    theirs, first = copy.deepcopy(ours), [next(iter(arrays.values())).copy() for arrays in ours[:2]]
    with interpreting():
        expected = strict(step)(*theirs, np.random.default_rng(1))
    assert_close(strict(step, device)(*ours, np.random.default_rng(1)), expected, 1e-9)
    for actual, wanted, before in zip(ours, theirs, first):
        assert_close(actual, wanted, 1e-8)
        assert not np.allclose(next(iter(actual.values())), before)


@pytest.mark.parametrize("name", SMALL)
def test_inference_agrees_with_the_interpreter(name):
    check_inference(SMALL[name], "cpu")


@pytest.mark.parametrize("name", [name for name in SMALL if name != "resnet152"])  # which repeats ResNet-50's blocks
def test_training_agrees_with_the_interpreter(name):
    check_training(SMALL[name], "cpu")


@pytest.mark.parametrize("check", [check_inference, check_training])
def test_model_agrees_on_cuda(cuda, check):
    check(SMALL["dense_encoder"], cuda)


def test_tied_weights_get_the_gradient_of_both_uses():
    model = MODELS["autoencoder"]
    parameters, *others = arrays_of(model, "float64")
    with interpreting():
        loss, gradients = strict(model.loss), tracejit.grad(model.loss)(parameters, *others)
        for name in [name for name in parameters if name.startswith("tied")]:
            step = 1e-8 * np.random.default_rng(1).standard_normal(parameters[name].shape)
            ahead, behind = (loss(parameters | {name: parameters[name] + s}, *others) for s in (step, -step))
            assert (ahead - behind) / 2 == pytest.approx(np.vdot(gradients[name], step), rel=1e-4, abs=0)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_yolo_inference_has_no_kernel_for_a_batch_norm_or_an_activation(target):
    model = MODELS["yolov2"]
    forward = tracejit.compile(model.forward, strict=True, device=target)
    report = forward.explain(*tracejit.freeze(model.initialise()), np.zeros((1, *model.input_shape), np.float32))
    holders = [k for k in report.kernels if any(op.endswith(("batch_norm", "leaky_relu")) for op in k.operations)]
    assert [kernel.kind for kernel in holders] == ["conv"] * 21, report


@pytest.mark.parametrize("fault", [1e-3, np.nan])
def test_agreement_finds_a_fault_in_one_small_array(fault):
    large, tiny = np.full(1000, 100.0), np.ones(2)
    sound = ("large", large * (1 + 2e-6), large * (1 - 1e-6), large)
    assert agreement.measure([sound, ("tiny", tiny * (1 + 1e-6), tiny, tiny)]).worst == pytest.approx(2)
    errors = agreement.measure([sound, ("tiny", tiny * (1 + fault), tiny, tiny)])
    assert errors.culprit == "tiny"
    assert not errors.worst <= agreement.ALLOWANCE["float32"]
