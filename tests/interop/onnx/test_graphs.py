"""Reading a file: what is lacking, what is damaged, and external data."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tracejit
from tests.onnx_models import imported, parsed
from tests.support import interpreting

SHIFT = "g (float[3] x) => (y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }"


def saved_apart(folder):
    """Return the path of a model whose weight is in weights.bin beside it."""
    folder.mkdir()
    model = parsed(SHIFT)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.float32([1, 2, 3]), "w"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return folder / "m.onnx"


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(location)
    path.write_bytes(model.SerializeToString())


def test_every_missing_operator_is_listed_at_once():
    graph = """g (x, c) => (y) {
        [first] a = own.Mystery(x)
        y = If(c) <then_branch = t () => (b) { b = RoiAlign(a, a, a) }, else_branch = e () => (b) { b = own.f(a) }>
    }"""
    function = '<domain: "own", opset_import: ["" : 20]> f (a) => (b) { b = Multinomial(a) }'
    with pytest.raises(tracejit.TraceError, match=r"Multinomial .*, RoiAlign .*, own.Mystery \(first at node `first`"):
        imported(graph, functions=function)


@pytest.mark.parametrize(
    ("graph", "opset", "kind", "message"),
    [
        (SHIFT, 6, tracejit.TraceError, "has opset 6"),
        (SHIFT, 999, tracejit.TraceError, "has opset 999"),
        ("g (x) => (y) { y = com.microsoft.QLinearSoftmax(x) }", 20, tracejit.TraceError, "in the QDQ format"),
        ("g (string[1] s) => (y) { y = Identity(s) }", 20, tracejit.TraceError, "input `s`: the type STRING"),
        ("g (x) => (y) { [n] y = Add(x, q) }", 20, ValueError, "`n`.* needs `q`"),
        ("g (x) => (y) { [n] y = Neg(q)  q = Neg(y) }", 20, ValueError, "`n`.* needs `q`"),
        ("g (x) => (z) { y = Relu(x) }", 20, ValueError, "no node gives the output `z`"),
        ("g (x) => (y) { [n] y = Relu(x, x) }", 20, ValueError, "`n`.* cannot have 2 inputs"),
        ("g (x) => (y) { [n] y = Relu<slope = 1>(x) }", 20, ValueError, "an attribute `slope`"),
        ("g (x) => (y) <float[3] w = {1, 2}> { y = Add(x, w) }", 20, ValueError, "initializer `w`"),
    ],
)
def test_a_faulty_model_is_refused_as_it_is_read(graph, opset, kind, message):
    with pytest.raises(kind, match=message):
        imported(graph, opset=opset)


def test_nodes_may_be_out_of_order_as_a_converter_to_float16_leaves_them():
    model = imported("""g (float[2] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Add(b, half)  b = Neg(half) }, else_branch = e () => (twice) {}>
        twice = Add(half, half)
        half = Cast<to = 10>(x)
    }""")
    with interpreting():
        assert [model([1, 2], np.array(c))[0].tolist() for c in (True, False)] == [[0, 0], [2, 4]]


def test_a_function_that_calls_itself_is_refused():
    function = '<domain: "own", opset_import: ["own" : 1]> f (a) => (b) { b = own.f(a) }'
    with pytest.raises(ValueError, match="`f` calls itself"):
        imported("g (x) => (y) { y = own.f(x) }", functions=function)


def test_a_file_that_is_cut_anywhere_or_of_another_kind_is_named(tmp_path):
    whole = parsed(SHIFT).SerializeToString()
    last_opset = whole.rindex(b"B\x07\n\x03own")  # without this entry, the model is still whole
    for data in [whole[:end] for end in range(len(whole)) if end != last_opset] + [b"version https://git-lfs\n"]:
        (path := tmp_path / "model.onnx").write_bytes(data)
        with pytest.raises(ValueError, match=r"model\.onnx"):
            tracejit.from_onnx(path)


def test_external_data_is_found_from_any_working_folder(tmp_path):
    with interpreting():
        assert tracejit.from_onnx(saved_apart(tmp_path / "é m"), strict=True)([1, 1, 1])[0].tolist() == [2, 3, 4]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_models_folder_is_not_read(tmp_path, way):
    path, outside = saved_apart(tmp_path / "model"), tmp_path / "model-other.bin"
    (path.parent / "weights.bin").rename(outside)
    if way == "link":
        (path.parent / "weights.bin").symlink_to(outside)
    else:
        relocate(path, outside if way == "absolute" else "../model-other.bin")
    with pytest.raises(ValueError, match=r"initializer `w`: .* leads out of the model's folder"):
        tracejit.from_onnx(path)


def test_a_linked_model_has_the_folder_that_it_leads_to_as_well(tmp_path):
    blobs, snapshot = saved_apart(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    (path := snapshot / "model.onnx").symlink_to(blobs / "m.onnx")
    assert tracejit.from_onnx(path).weights["w"].tolist() == [1, 2, 3]
    (snapshot / "weights.bin").symlink_to((blobs / "weights.bin").rename(blobs / "5e1f"))
    assert tracejit.from_onnx(path).weights["w"].tolist() == [1, 2, 3]
    (blobs / "5e1f").symlink_to((blobs / "5e1f").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        tracejit.from_onnx(path)


def test_external_data_that_is_short_missing_or_out_of_reach_is_named(tmp_path):
    path = saved_apart(tmp_path / "model")
    with pytest.raises(ValueError, match="Pass the model's path"):
        tracejit.from_onnx(onnx.load(path, load_external_data=False))
    (path.parent / "weights.bin").write_bytes(bytes(8))
    with pytest.raises(ValueError, match=r"weights\.bin does not hold its 12 bytes"):
        tracejit.from_onnx(path)
    (path.parent / "weights.bin").unlink()
    with pytest.raises(ValueError, match=r"weights\.bin, which is no file"):
        tracejit.from_onnx(path)
