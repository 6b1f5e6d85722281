"""The autoencoder, VisualBackProp, the operator norm, the heat solver and the photograph classifier."""

import contextlib
import io
import json
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from safetensors.numpy import save_file

from tests.support import ROOT, interpreting, normal, strict

sys.path.insert(0, str(ROOT / "examples"))

import autoencoder
import classify
import conductivity
import mnist_data
import operator_norm
import pictures
import pretrained
import visual_backprop
from models.layers import Model
from models.resnet import imagenet_resnet


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a script's `main`, with no way to download anything, and return what it printed."""

    def offline(*_):
        raise ConnectionError

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script.__name__, *map(str, arguments)])
        script.main()
        return capsys.readouterr().out

    monkeypatch.setattr(pretrained, "hf_hub_download", offline)
    return run


def few_digits(folder, count):
    for prefix, digits in zip(("train", "t10k"), mnist_data.load()):
        for name, array in zip(("images-idx3", "labels-idx1"), digits):
            array = array[:count].astype(np.uint8)
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    return folder


def rows_of(path):
    cell = 28 * pictures.ZOOM + pictures.GAP
    with Image.open(path) as picture:
        grid = np.asarray(picture) / 255
    inside = slice(pictures.GAP // 2, -pictures.GAP // 2, pictures.ZOOM)
    return grid.reshape(-1, cell, 10, cell).transpose(0, 2, 1, 3)[:, :, inside, inside]


def test_autoencoder_draws_reconstructions_that_resemble_their_own_digits(run, tmp_path):
    run(autoencoder, "--data", few_digits(tmp_path, 1000), "--epochs", 3, "--output", tmp_path / "out.png")
    digits, reconstructions = rows_of(tmp_path / "out.png")
    distances = np.square(reconstructions[:, None] - digits).mean(axis=(2, 3))
    assert list(distances.argmin(axis=1)) == list(range(10))
    assert distances.diagonal().mean() < 0.04


@pytest.mark.parametrize("arguments", [("--epochs", 0), ("--output", "missing/out.png"), ("--output", "out.txt")])
def test_bad_options_stop_a_script_before_it_trains(run, capsys, arguments):
    with pytest.raises(SystemExit):
        run(autoencoder, *arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def spread(mask, kernel, stride, padding, sides):
    """A transposed convolution with a kernel of ones."""
    canvas = np.zeros((len(mask), 1, sides[0] + 2 * padding, sides[1] + 2 * padding))
    for row, column in np.ndindex(mask.shape[2:]):
        window = canvas[..., stride * row :, stride * column :][..., : kernel[0], : kernel[1]]
        window += mask[..., row, column, None, None]
    return canvas[..., padding : padding + sides[0], padding : padding + sides[1]]


def test_general_mask_covers_the_edge_that_a_stride_leaves_over(device):
    # A 3x3 convolution with padding 1, then 2x2 pooling that misses the last row, then a 3x3 with stride 2.
    maps = [normal(2, 3, 11, 8), normal(2, 4, 11, 8), normal(2, 4, 5, 4), normal(2, 5, 3, 2)]
    means = [layer.mean(axis=1, keepdims=True) for layer in maps]
    mask = spread(means[3], (3, 4), 2, 1, (5, 4)) * means[2]
    mask = spread(mask, (3, 2), 2, 0, (11, 8)) * means[1]
    mask = spread(mask, (3, 3), 1, 1, (11, 8)) * means[0]
    expected = [(one - one.min()) / np.ptp(one) for one in mask]
    actual = strict(lambda maps: visual_backprop.general_mask(maps, [(1, 1), (2, 0), (2, 1)]), device)(maps)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_fixed_mask_follows_its_formula():
    maps = [normal(2, channels, side, side) for channels, side in [(1, 28), (6, 14), (5, 7), (4, 7), (3, 7)]]
    _, first, second, third, fourth = (layer.mean(axis=1, keepdims=True) for layer in maps)
    expected = spread(spread(fourth * third * second, (4, 4), 2, 1, (14, 14)) * first, (4, 4), 2, 1, (28, 28))
    np.testing.assert_allclose(strict(visual_backprop.fixed_mask)(maps), expected, atol=1e-12)
    assert not strict(visual_backprop.rescaled)(np.ones((1, 1, 2, 2))).any()


def test_visual_backprop_draws_both_masks(run, tmp_path):
    run(visual_backprop, "--data", few_digits(tmp_path, 100), "--output", tmp_path / "out.png")
    digits, general, fixed = rows_of(tmp_path / "out.png")
    for masks in general, fixed:
        assert (np.ptp(masks, axis=(1, 2)) == 1).all()
    # The general form ends by multiplying by the input, so it is flat wherever that is black.
    assert all(np.ptp(mask[digit == 0]) == 0 for mask, digit in zip(general, digits))


def dense_matrix(w, sides, stride, padding):
    basis = np.eye(w.shape[1] * sides[0] * sides[1]).reshape(-1, w.shape[1], *sides)
    padded = np.pad(basis, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], axis=(2, 3))[:, :, ::stride, ::stride]
    return np.einsum("ncyxuv,fcuv->nfyx", windows, w).reshape(len(basis), -1)


@pytest.mark.parametrize(("stride", "padding"), [(1, 1), (2, 0), (3, 2)])
def test_operator_norm_is_the_largest_singular_value(stride, padding):
    w = normal(3, 2, 3, 3)
    exact = np.linalg.svd(dense_matrix(w, (6, 5), stride, padding), compute_uv=False)[0]
    assert exact * (1 - 1e-12) <= operator_norm.operator_norm(w, (6, 5), stride, padding) <= exact * (1 + 1e-3)


def test_operator_norm_script(run):
    # A 1x1 convolution is its matrix at every pixel, so there the two norms coincide.
    ours, reshaped = (line.split()[-1] for line in run(operator_norm, "--kernel", 1, "--side", 2).splitlines())
    assert ours == reshaped
    with pytest.raises(SystemExit):
        run(operator_norm, "--kernel", 9, "--side", 2)


COLOURS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
GREY = COLOURS[..., :1].repeat(3, axis=2)
SEEN = np.arange(20)[:, None] < 15
ALPHA = np.broadcast_to(SEEN * np.uint8(255), (12, 20, 1))
DEEP = COLOURS[..., 0] * np.uint16(257)


def paletted():
    picture = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    picture.putpalette(COLOURS.tobytes())
    return picture


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(
    ("name", "picture", "options", "expected"),
    [
        ("rgb.png", Image.fromarray(COLOURS), {}, COLOURS),
        ("grey.png", Image.fromarray(COLOURS[..., 0]), {}, GREY),
        ("rgba.png", Image.fromarray(np.dstack([COLOURS, ALPHA])), {}, np.where(SEEN, COLOURS, 255)),
        ("grey-alpha.png", Image.fromarray(np.dstack([GREY[..., 0], ALPHA])), {}, np.where(SEEN, GREY, 255)),
        ("palette.gif", paletted(), {}, COLOURS),
        ("clear.png", paletted(), {"transparency": bytes(ALPHA.ravel())}, np.where(SEEN, COLOURS, 255)),
        ("16-bit.png", Image.fromarray(DEEP), {}, GREY),
        ("16-bit.pgm", Image.fromarray(DEEP), {}, GREY),
        ("16-bit.tiff", Image.fromarray(DEEP.astype(">u2")), {}, GREY),
        ("cmyk.tiff", Image.fromarray(COLOURS).convert("CMYK"), {}, COLOURS),
        ("turned.png", Image.fromarray(np.rot90(COLOURS)), oriented(6), COLOURS),
        ("turned.tiff", Image.fromarray(np.rot90(COLOURS, -1)), oriented(8), COLOURS),
        ("mirrored.png", Image.fromarray(COLOURS[:, ::-1]), oriented(2), COLOURS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pictures_read_as_a_viewer_shows_them(tmp_path, name, picture, options, expected):
    picture.save(tmp_path / name, **options)
    np.testing.assert_array_equal(pictures.read_photo(tmp_path / name), expected)


def test_bad_pictures_get_a_cause(tmp_path):
    Image.fromarray(COLOURS).save(tmp_path / "whole.png")
    Image.fromarray(DEEP.astype(np.float32)).save(tmp_path / "floats.tiff")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:300])
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    causes = {"cut.png": "damaged", "page.jpg": "not a picture", "floats.tiff": "32-bit", "none": "No such", "": "dir"}
    for name, cause in causes.items():
        with pytest.raises(pictures.PictureError, match=f"{name}: .*{cause}"):
            pictures.read_photo(tmp_path / name)


def test_deep_pictures_that_pillow_would_misread_are_refused(tmp_path):
    Image.fromarray(DEEP).save(tmp_path / "scan.png", transparency=0)
    Image.fromarray(DEEP).save(tmp_path / "film.tif", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0})
    # Pillow writes neither 16-bit colour nor 12-bit grey, so these two get their depth from an edited header.
    Image.fromarray(COLOURS).save(tmp_path / "colour.png", transparency=(0, 0, 0))
    png = bytearray((tmp_path / "colour.png").read_bytes())
    png[24] = 16
    png[29:33] = zlib.crc32(png[12:29]).to_bytes(4)
    (tmp_path / "colour.png").write_bytes(png)
    Image.fromarray(DEEP).save(tiff := tmp_path / "camera.tif")
    entry = struct.pack("<HHI", ExifTags.Base.BitsPerSample, 3, 1)
    tiff.write_bytes(tiff.read_bytes().replace(entry + bytes([16]), entry + bytes([12])))
    causes = {"scan.png": "transparent", "colour.png": "transparent", "film.tif": "is white", "camera.tif": "12-bit"}
    for name, cause in causes.items():
        with pytest.raises(pictures.PictureError, match=f"{name}: .*{cause}.*8-bit PNG"):
            pictures.read_photo(tmp_path / name)


def test_the_input_is_the_normalised_centre():
    pixels = np.zeros((100, 300, 3), np.uint8)
    pixels[:, 100:200] = (255, 0, 51)
    expected = np.array([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225]).reshape(1, 3, 1, 1)
    actual = classify.to_input(Image.fromarray(pixels))
    np.testing.assert_allclose(actual, np.broadcast_to(expected, (1, 3, 224, 224)), rtol=1e-6)


def tiny_resnet(depth=18):
    return Model(lambda net, x: imagenet_resnet(net, x, depth, classes=3, width=2), (3, 224, 224))


def checkpoint(model):
    parameters, statistics = model.initialise()
    return parameters | statistics | {"bn1.num_batches_tracked": np.array(7)}


@pytest.fixture
def files(tmp_path):
    photo, weights = tmp_path / "photo.jpg", tmp_path / "tiny.safetensors"
    Image.fromarray(COLOURS).save(photo)
    save_file(checkpoint(tiny_resnet()), weights)
    return photo, "--model", weights


def test_classify_lists_the_likeliest_classes(run, files, tmp_path):
    model = tiny_resnet()
    with interpreting():
        (logits,) = strict(model.forward)(*model.initialise(), classify.to_input(pictures.read_photo(files[0])))
    order, probabilities = np.argsort(-logits), np.exp(logits) / np.exp(logits).sum()
    lines = [line.split("%  ") for line in run(classify, *files).splitlines()]
    assert [name for _, name in lines] == [f"class {number}" for number in order]
    np.testing.assert_allclose([float(percent) for percent, _ in lines], 100 * probabilities[order], atol=0.06)

    names = ["cat", "dog", "émeu"]
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    assert run(classify, *files, "--labels", tmp_path / "config.json", "--top", 1).split()[1:] == [names[order[0]]]

    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        run(classify, *files, "--labels", tmp_path / "config.json")
    terminal.seek(0)
    assert sorted(terminal.read().split()[1::2]) == ["\\xe9meu", "cat", "dog"]


def test_bottlenecks_and_half_precision_are_recognised(tmp_path):
    stored = {name: array.astype(np.float16) for name, array in checkpoint(tiny_resnet(50)).items()}
    save_file(stored, tmp_path / "half.safetensors")
    weights = classify.read_weights(str(tmp_path / "half.safetensors"))
    assert weights["layer4.2.conv3.weight"].dtype == np.float32
    np.testing.assert_array_equal(weights["fc.weight"], stored["fc.weight"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fc.bias": None}, "has no array fc.bias"),
        ({"layer2.1.bn1.running_var": None}, "has no array layer2.1.bn1.running_var"),
        ({"layer1.0.se.fc1.weight": np.ones(2)}, "layer1.0.se.fc1.weight, which a plain ResNet does not"),
        ({"conv1.weight": np.ones((2, 1, 7, 7))}, r"shape \(2, 1, 7, 7\), not \(2, 3, 7, 7\)"),
        ({"bn1.bias": np.array([0, np.nan])}, "bn1.bias holds NaN"),
    ],
)
def test_other_networks_are_refused(run, files, change, cause):
    arrays = checkpoint(tiny_resnet()) | change
    save_file({name: array for name, array in arrays.items() if array is not None}, files[2])
    with pytest.raises(SystemExit, match=cause):
        run(classify, *files)


def test_bad_sources_get_a_cause(run, files, tmp_path):
    (tmp_path / "two.json").write_text('{"id2label": {"0": "cat", "1": "dog"}}')
    for arguments, cause in [
        (("--model", files[0]), "cannot be read as safetensors"),
        (("--model", "timm/resnetblur50.bt_in1k"), "neither a file nor"),
        (("--model", "timm/resnet18.a1_in1k"), "cannot download model.safetensors"),
        (("--labels", tmp_path / "two.json"), "names 2 classes, but the model has 3"),
        (("--labels", files[0]), "cannot be read as labels"),
    ]:
        with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
            run(classify, *files, *arguments)


@pytest.mark.usefixtures("run")
def test_classes_are_numbered_when_their_names_cannot_be_had(capsys):
    assert classify.class_names(None, 1000)[285] == "class 285"
    assert "no names" in capsys.readouterr().err


def test_the_conductivity_is_recovered_and_plotted(run, tmp_path):
    with interpreting():
        printed = run(conductivity, "--cells", 12, "--iterations", 25, "--output", tmp_path / "plate.png")
    assert float(printed.partition("true field: ")[2].split()[0]) > 0.9
    with Image.open(tmp_path / "plate.png") as picture:
        assert picture.width > 2 * picture.height
