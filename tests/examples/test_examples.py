"""The examples: the idx reader, the demo, and the two recipes with known accuracies."""

import gzip
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

# The examples are scripts that import their neighbours, not a package.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

import mnist_data
import mnist_recipes
import train_mnist

import tracejit

ROOT = Path(__file__).resolve().parents[2]
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
ARRAYS = {
    IMAGES: np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8),
    LABELS: np.array([5, 0, 4, 1, 9, 2], np.uint8),
    TEST_IMAGES: np.random.default_rng(1).integers(256, size=(3, 28, 28), dtype=np.uint8),
    TEST_LABELS: np.array([7, 2, 1], np.uint8),
}


def idx(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()


FILES = {name: idx(array) for name, array in ARRAYS.items()}
GZIPPED = gzip.compress(FILES[IMAGES])


def write(folder, files):
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    return folder


def run_example(script, *arguments):
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return subprocess.run(
        [sys.executable, ROOT / "examples" / script, *arguments],
        env={**os.environ, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        timeout=600,
    )


SPELLINGS = {
    "plain": lambda name: name,
    "gz suffix": lambda name: f"{name}.gz",
    "dotted": lambda name: name.replace("-idx", ".idx"),
    "upper case": lambda name: f"{name}.gz".upper(),
    "own folder": lambda name: f"{name}/{name}",
    "dotted in own folder": lambda name: f"{name}/{name.replace('-idx', '.idx')}",
}


@pytest.mark.parametrize("encode", [bytes, gzip.compress], ids=["raw", "gzipped"])
@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_reads_every_spelling_and_encoding(tmp_path, spell, encode):
    write(tmp_path, {spell(name): encode(content) for name, content in FILES.items()})
    training, test = mnist_data.load(tmp_path)
    for loaded, expected in zip([*training, *test], ARRAYS.values(), strict=True):
        np.testing.assert_array_equal(loaded, expected)


# Each row: the files that replace good ones, the file to blame, and the cause.
BAD_FILES = {
    "missing": ({TEST_LABELS: None}, TEST_LABELS, "not found"),
    "empty folder": ({IMAGES: None, f"{IMAGES}/other": b""}, IMAGES, "not found"),
    "empty": ({IMAGES: b""}, IMAGES, "truncated"),
    "cut in the header": ({IMAGES: FILES[IMAGES][:10]}, IMAGES, "truncated"),
    "cut in the data": ({IMAGES: FILES[IMAGES][:-1]}, IMAGES, "truncated"),
    "cut gzip": ({IMAGES: GZIPPED[:-20]}, IMAGES, "truncated"),
    "gzip checksum": ({IMAGES: GZIPPED[:-8] + bytes(4) + GZIPPED[-4:]}, IMAGES, "corrupt gzip"),
    "gzip stream": ({IMAGES: GZIPPED[:10] + b"\xff" * 20}, IMAGES, "corrupt gzip"),
    "trailing bytes": ({LABELS: FILES[LABELS] + b"\0"}, LABELS, "corrupt"),
    "huge header": ({IMAGES: b"\0\0\x08\x03" + b"\xff" * 20}, IMAGES, "truncated"),
    "web page": ({IMAGES: b"<html>\n404</html>"}, IMAGES, "not an idx file"),
    "float elements": ({LABELS: b"\0\0\x0d" + FILES[LABELS][3:]}, LABELS, "unsigned bytes"),
    "no digits": ({IMAGES: idx(ARRAYS[IMAGES][:0])}, IMAGES, "no digits"),
    "other image size": ({IMAGES: idx(ARRAYS[IMAGES][:, :20])}, IMAGES, "20x28"),
    "label out of range": ({LABELS: FILES[LABELS][:-1] + b"\x0a"}, LABELS, "label 10"),
    "images for labels": ({IMAGES: FILES[LABELS], LABELS: FILES[IMAGES]}, IMAGES, "holds labels"),
    "counts differ": ({LABELS: FILES[TEST_LABELS]}, LABELS, "3 labels"),
    "test set for training set": (
        dict(zip([TEST_IMAGES, TEST_LABELS, IMAGES, LABELS], FILES.values())),
        IMAGES,
        "swapped",
    ),
}


@pytest.mark.parametrize(("changes", "culprit", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_bad_file_is_named_with_its_cause(tmp_path, changes, culprit, cause):
    with pytest.raises(mnist_data.DataError) as caught:
        mnist_data.load(write(tmp_path, FILES | changes))
    (line,) = str(caught.value).splitlines()
    path, _, explanation = line.partition(": ")
    assert path == str(tmp_path / culprit)
    assert cause in explanation


@pytest.mark.parametrize(("name", "cause"), [("absent", "no such folder"), (IMAGES, "not a folder")])
def test_data_must_be_a_folder(tmp_path, name, cause):
    with pytest.raises(mnist_data.DataError, match=cause):
        mnist_data.load(write(tmp_path, FILES) / name)


@pytest.mark.parametrize("script", ["train_mnist.py", "mnist_recipes.py"])
def test_scripts_report_bad_data_in_one_line(tmp_path, script):
    result = run_example(script, "--data", write(tmp_path, FILES | {IMAGES: GZIPPED[:-20]}))
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"error: {tmp_path / IMAGES}: truncated")


def test_subset_is_real_mnist():
    training, held_out = mnist_data.load()
    assert (training.images.shape, held_out.images.shape) == ((5000, 28, 28), (1250, 28, 28))
    assert training.labels[:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    assert not {image.tobytes() for image in training.images} & {image.tobytes() for image in held_out.images}


def test_demo_learns_in_one_epoch():
    result = run_example("train_mnist.py", "--epochs", "1")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 92
    assert re.search(r"^Device: (cpu|cuda)$", result.stdout, re.MULTILINE)
    assert "100/100" in result.stderr


def demo_losses(device, precision):
    """Every step sees the same batch, so each loss shows the update before it."""
    digits, _ = mnist_data.load()
    rng = np.random.default_rng(0)
    state = train_mnist.initialise(rng)
    # The demo starts these at zero, which would keep the convolutions out of the first loss and the first update.
    state[0]["output"][:] = 0.05 * rng.standard_normal(state[0]["output"].shape)
    state = tracejit.to_device(state, device)
    step = tracejit.compile(train_mnist.train_step, strict=True, precision=precision)
    losses = [step(*state, train_mnist.to_input(digits.images[:4]), digits.labels[:4], 0.001) for _ in range(3)]
    assert all((getattr(value, "device", "cpu") == "cuda") == (device == "cuda") for value in losses)
    return [float(value) for value in losses]


@pytest.fixture(scope="module")
def cpu_losses():
    return demo_losses("cpu", "default")


@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 2e-5), ("default", 1e-2)])
def test_demo_steps_on_cuda_match_the_cpu(cuda, cpu_losses, precision, tolerance):
    assert cpu_losses[-1] < 0.8 * cpu_losses[0]
    np.testing.assert_allclose(demo_losses(cuda, precision), cpu_losses, rtol=tolerance)


def test_demo_says_how_to_get_the_extra(monkeypatch, capsys):
    def refuse(*args, **options):
        raise tracejit.errors.missing_cuda_extra()

    monkeypatch.setattr(tracejit, "devices", lambda: ("cpu",))
    monkeypatch.setattr(tracejit, "compile", refuse)
    for tool, wanted, advises in [(None, None, False), ("nvidia-smi", "cpu", False), ("nvidia-smi", None, True)]:
        monkeypatch.setattr(train_mnist.shutil, "which", lambda _, tool=tool: tool)
        assert train_mnist.choose_device(wanted) == "cpu"
        assert ("pip install" in capsys.readouterr().out) == advises
    with pytest.raises(SystemExit, match="pip install"):
        train_mnist.choose_device("cuda")


def descend_by_hand(layers, x, labels):
    """One step of the recipes, with the backward pass written out."""
    inputs = [x]
    for weights, bias in layers[:-1]:
        inputs.append(np.maximum(inputs[-1] @ weights + bias, 0))
    logits = inputs[-1] @ layers[-1][0] + layers[-1][1]
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    cotangent = exponentials / exponentials.sum(axis=1, keepdims=True) - np.eye(10)[labels]
    for (weights, bias), layer_input in zip(reversed(layers), reversed(inputs)):
        input_cotangent = (cotangent @ weights.T) * (layer_input > 0)
        weights -= 1e-3 * layer_input.T @ cotangent
        bias -= 1e-3 * cotangent.sum(axis=0)
        cotangent = input_cotangent


@pytest.mark.parametrize(
    ("make_layers", "dtype", "tolerance"),
    [
        (mnist_recipes.logistic_regression_layers, np.float32, 1e-4),
        # In float32 one relu input rounded across zero changes a whole gradient term, and the MLP's large
        # steps amplify that. The same code runs in float64, where the comparison can be tight.
        (mnist_recipes.mlp_layers, np.float64, 1e-9),
    ],
    ids=["logistic regression", "mlp"],
)
def test_recipe_steps_match_gradients_by_hand(make_layers, dtype, tolerance):
    digits, _ = mnist_data.load()
    x = digits.images.reshape(-1, 784) / 256
    targets = np.eye(10, dtype=dtype)[digits.labels]
    ours = [(weights.astype(dtype), bias.astype(dtype)) for weights, bias in make_layers()]
    theirs = [(weights.astype(np.float64), bias.astype(np.float64)) for weights, bias in make_layers()]
    for start in range(0, 4000, 1000):
        batch = slice(start, start + 1000)
        mnist_recipes.train_step(ours, x[batch].astype(dtype), targets[batch], mnist_recipes.RATE)
        descend_by_hand(theirs, x[batch], digits.labels[batch])
    for our_layer, their_layer in zip(ours, theirs):
        for actual, expected in zip(our_layer, their_layer):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("recipe", [mnist_recipes.logistic_regression, mnist_recipes.mlp])
def test_recipes_learn_on_the_subset(recipe):
    # Usually about 0.9, but the MLP's accuracy dips on some epochs, and rounding decides which.
    assert recipe(mnist_data.load()[0], epochs=15) >= 0.6


@pytest.fixture(scope="module")
def full_training_set():
    folder = os.environ.get("TRACEJIT_MNIST_DIR")
    if not folder:
        pytest.skip("set TRACEJIT_MNIST_DIR to the folder of the full MNIST idx files")
    return mnist_data.load(Path(folder))[0]


def test_logistic_regression_reaches_its_known_accuracy(full_training_set):
    # The order of summation may move one borderline digit of the 10,000.
    assert mnist_recipes.logistic_regression(full_training_set) == pytest.approx(0.9282, abs=1.5e-4)


def test_mlp_reaches_its_known_accuracy(full_training_set):
    assert mnist_recipes.mlp(full_training_set) >= 0.968
