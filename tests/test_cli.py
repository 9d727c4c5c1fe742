import json
import os
import zipfile

import numpy as np
import pytest
from PIL import Image

from asyncedge._cli import main
from asyncedge._cli.labels import read_labels

from .helpers import only, python
from .models import onnx, random_weights, tflite


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cli(content, command, *arguments, status=0):
        (tmp_path / "model").write_bytes(content)
        assert main([command, "model", *arguments]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return cli


def test_inspect(cli, models, runtime):
    content = models.centre((None, 4), 0)
    report = cli(content, "inspect", "--json", "--runtime", runtime)
    assert report["runtime"] == runtime
    assert report["signatures"]["default"]["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": [None, 4], "quantization": None}
    ]
    assert "depends on other rows" in report["batching"]["reason"]
    assert "? x 4" in cli(content, "inspect")
    assert "Can be batched" in cli(models.identity((None, 4)), "inspect")


def test_inspect_shows_quantization_and_keeps_names_as_text(cli):
    g = tflite.Builder().graph()
    x = g.input("[bold]\x1b[2J:smile:", (1,), "int8", (0.5, -10))
    shown = cli(g.finish(x).build(), "inspect")
    assert "scale 0.5, zero point -10" in shown
    assert r"[bold]\x1b[2J:smile:" in shown


@pytest.mark.parametrize("files", [["a.npy", "b.npy"], ["b=b.npy", "a.npy"], ["both.npz"]])
def test_run_takes_arrays_and_saves_outputs(cli, models, files):
    np.save("a.npy", [5.0, 7.0]), np.save("b.npy", [1.0, 2.0])
    np.savez("both.npz", b=[1.0, 2.0], a=[5.0, 7.0])
    report = cli(models.subtract((2,)), "run", *files, "--json", "--output", "out.npz")
    assert report["runs"][0]["outputs"]["y"]["mean"] == 4.5
    with np.load("out.npz") as saved:
        assert saved["y"].tolist() == [4, 5]


@only("onnxruntime")
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "first"),
    [
        ((1, 2, 2, 3), "uint8", [], [255, 0, 0, 255, 0, 0]),
        ((1, 2, 2, 3), "int8", [], [127, -128, -128, 127, -128, -128]),
        ((None, 3, 2, 2), "float32", ["--pixel-range", "-1", "1"], [1, 1, 1, 1, -1, -1]),
        ((1, 2, 2), "uint8", [], [76] * 4),
    ],
)
def test_run_fits_an_image_to_the_input(cli, models, shape, dtype, options, first):
    for mode in ("RGB", "RGBA", "P"):
        Image.new("RGB", (9, 5), "red").convert(mode).save("red.png")
        report = cli(models.identity(shape, dtype), "run", "red.png", "--json", *options)
        assert report["runs"][0]["outputs"]["y"]["first"] == first


@pytest.mark.parametrize(
    ("name", "pixel", "seen"),
    [
        ("deep.png", np.uint16([[0x4000]]), 64),
        ("deep.pgm", np.uint16([[0x4000]]), 64),
        ("clear.png", np.uint8([[[0, 0, 0, 0]]]), 255),
    ],
)
def test_run_sees_an_image_as_a_viewer_shows_it(cli, name, pixel, seen):
    Image.fromarray(pixel).save(name)
    report = cli(tflite.identity((1, 2, 2, 1), "uint8"), "run", name, "--json")
    assert report["runs"][0]["outputs"]["y"]["first"] == [seen] * 4


def test_run_scales_pixels_for_a_quantized_input_if_asked(cli):
    Image.new("L", (2, 2), 255).save("white.png")
    arguments = ["run", "white.png", "--float-io", "--pixel-range", "0", "2", "--json"]
    report = cli(tflite.identity((1, 2, 2, 1), "uint8", (0.5, 0)), *arguments)
    assert report["runs"][0]["outputs"]["y"]["max"] == 2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["float.tif"], "no fixed range"),
        (["photos.zip"], "other things than arrays"),
        (["damaged.npz"], "cannot use damaged.npz"),
        (["x.npy", "a.npz"], "gives ['a']"),
        (["a=x.npy", "a=x.npy"], "gives ['a']"),
    ],
)
def test_files_that_are_in_doubt_are_refused(cli, tmp_path, files, words):
    x = np.ones((1, 2, 2, 1), np.float32)
    np.save("x.npy", x), np.savez_compressed("a.npz", a=x)
    Image.fromarray(x[0, ..., 0]).save("float.tif")
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.write("float.tif")
    content = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "damaged.npz").write_bytes(content[:55] + b"\xff" * 20 + content[75:])
    assert words in cli(tflite.subtract(x.shape), "run", *files, status=1)


@pytest.mark.parametrize(
    "text",
    [
        "ant\nbee\ncafé",
        "\ufeffant\r\nbee\r\ncafé\r\n\r\n",
        "\nant\n\nbee\n\ncafé",
        "ant\n\ncafé\n",
        "0 ant\n1 bee\n2  café\n",
        "2 café\n0 ant\n1 bee\n",
    ],
)
def test_run_names_the_best_scores(cli, tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    np.save("x.npy", np.uint8([[64, 0, 128]]))
    content = tflite.identity((1, 3), "uint8", (1 / 256, 0))
    report = cli(content, "run", "x.npy", "--labels", "labels.txt", "--top", "2", "--json")
    best = [(top["label"], top["score"]) for top in report["runs"][0]["labels"]]
    assert best == [("café", 0.5), ("ant", 0.25)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.npy"], "No such file"),
        (["labels.txt"], "not a .npy, .npz or image"),
        (["floats.npy"], "--float-io"),
        (["z=floats.npy"], "['x']"),
        (["photo.png"], "not an image's"),
        (["floats.npy", "--signature", "other"], "['serving_default']"),
        (["floats.npy", "--float-io", "--labels", "labels.txt"], "has 1 labels"),
        (["floats.npy", "--float-io", "--output", "absent/out.npz"], "No such file"),
    ],
)
def test_mistakes_get_one_line(cli, tmp_path, arguments, words):
    np.save("floats.npy", [1.0, 2.0])
    Image.new("L", (2, 2)).save("photo.png")
    (tmp_path / "labels.txt").write_text("only")
    message = cli(tflite.identity((2,), "int8", (1.0, 0)), "run", *arguments, status=1)
    assert words in message
    assert message.count("\n") == 1


def test_labels_that_count_from_one_keep_their_numbers(tmp_path):
    (tmp_path / "labels.txt").write_text("2 stars\n1 star\n")
    assert read_labels(tmp_path / "labels.txt") == ["1 star", "2 stars"]


def test_bench(cli, models):
    options = ["--seconds", "0.02", "--callers", "1", "8"]
    report = cli(models.subtract((None, 4)), "bench", *options, "--json")
    servers = ["asyncedge", "batching", "to_thread"]
    assert [(row["callers"], row["server"]) for row in report["rows"]] == [
        (callers, server) for callers in (1, 8) for server in servers
    ]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in report["rows"])
    assert "batching" in report["advice"]
    assert "cannot be batched" in cli(models.identity((3,)), "bench", *options)


@pytest.mark.parametrize("command", ["inspect", "bench"])
def test_a_pipe_is_not_taken_for_a_model_that_cannot_be_batched(command, capsys):
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as pipe:
            pipe.write(tflite.dense(random_weights(2, 2)))
        assert main([command, f"/dev/fd/{source}"]) == 1
    assert "save it to a file" in capsys.readouterr().err


@only("onnxruntime")
def test_inputs_are_made_up_at_a_length_that_suits(cli, models):
    assert "x of 1 x 512" in cli(models.reshape((1, None), (-1, 256)), "profile", "--runs", "1")
    assert "give it files" in cli(models.reshape((1, None), (-1, 7)), "profile", status=1)


def test_an_input_that_is_a_map_is_refused(cli):
    helper = onnx.helper
    kind = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
    node = onnx.node("DictVectorizer", ["x"], ["y"], domain="ai.onnx.ml", string_vocabulary=["a"])
    values = [helper.make_value_info("x", kind)], [onnx.value("y", None)]
    content = onnx.build([node], *values, domains=["ai.onnx.ml"])
    assert "which no array holds" in cli(content, "inspect", status=1)


def test_inspect_outlives_a_model_that_crashes_when_it_runs(tmp_path):
    g = tflite.Builder().graph()
    least, ones = g.constant([-(2**31)], "int32"), g.input("x", (None, 1), "int32")
    minus_one = g.op("MINIMUM", [ones, g.constant([-1], "int32")], (None, 1), "int32")
    content = g.finish(g.op("FLOOR_MOD", [least, minus_one], (None, 1), "int32")).build()
    (tmp_path / "model").write_bytes(content)
    done = python("from asyncedge._cli import main; main()", "inspect", tmp_path / "model")
    assert (done.returncode, "? x 1" in done.stdout) == (0, True)
