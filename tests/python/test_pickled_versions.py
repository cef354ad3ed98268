"""A pickled model or reader gives what its parent would, or says that the file has changed."""

import os
import pickle

import numpy as np
import onnx
import pytest

import onnx_models as models
import plugbay as pb
from places import Place
from web_site import Site

X = np.ones(1 << 15, "f4")


def files_of(weight, *, external, op="Mul"):
    """A model's files by name. They have the same sizes for any weight and op."""
    w = np.full(X.shape, weight, "f4")
    built = models.model([models.node(op, "x w", "y")], {"x": X}, ["y"], {"w": w})
    if external:
        onnx.external_data_helper.set_external_data(built.graph.initializer[0], "w.bin")
        built.graph.initializer[0].ClearField("raw_data")
    return {"m.onnx": built.SerializeToString()} | ({"w.bin": w.tobytes()} if external else {})


def result(model):
    return float(model.run(X)["y"][-1])


def sent(it):
    """A pickle reads its file anew in the process that made it, as it would in any other."""
    return pickle.loads(pickle.dumps(it))


@pytest.fixture(params=["file", "gs", "http", "http with no versions"])
def store(request, tmp_path, serve):
    """Where files are put, the URI that they are then under, and a runtime that can read that."""
    if request.param == "gs":
        place = Place(request.getfixturevalue("gcs"))
        options = {f"gcs.{key}": value for key, value in place.options.items()}
        return place, place.uri, pb.Runtime(options=options)
    if request.param == "file":
        return Place(tmp_path), tmp_path, None
    return Place(tmp_path), serve(Site(tmp_path, validators=request.param == "http")).url, None


@pytest.mark.parametrize("pickled", ["before", "after"])
@pytest.mark.parametrize("changed", ["inner weight", "external weight", "op"])
def test_a_change_of_the_same_size_is_an_error(store, changed, pickled):
    (place, root, runtime), external = store, changed != "inner weight"
    old = files_of(2, external=external)
    new = (
        files_of(2, external=True, op="Add") if changed == "op" else files_of(3, external=external)
    )
    for name, content in old.items():
        place.put(name, content)
    # A local file's version must differ for the double of a web server, which goes by it.
    for name in old if place.scheme == "file" else ():
        os.utime(place.root / name, (1, 1))
    model, other = (pb.load(f"{root}/m.onnx", runtime=runtime) for _ in range(2))
    assert result(sent(other)) == 2
    early = sent(model) if pickled == "before" else None
    for name, content in new.items() - old.items():
        place.put(name, content)
    with pytest.raises(OSError, match=r"m\.onnx: it or a file of its weights has changed"):
        result(early or sent(model))


@pytest.mark.parametrize("name", ["m.onnx", "w.bin"])
def test_a_file_that_is_gone_is_an_error_and_a_copy_in_its_place_serves(tmp_path, name):
    files = files_of(2, external=True)
    for own, content in files.items():
        (tmp_path / own).write_bytes(content)
    model = pb.load(tmp_path / "m.onnx")
    (tmp_path / name).rename(tmp_path / "kept, so that its inode is not used again")
    with pytest.raises(FileNotFoundError, match=rf"{name}.*is gone"):
        result(sent(model))
    (tmp_path / name).write_text("<html>")
    with pytest.raises(OSError, match=r"has changed.*HTML"):
        result(sent(model))
    (tmp_path / name).write_bytes(files[name])
    assert result(sent(sent(model))) == 2


def test_pickling_downloads_no_weights(gcs, gcs_double):
    for name, content in files_of(2, external=True).items():
        gcs.put(name, content)
    runtime = pb.Runtime(options={"gcs.endpoint": gcs_double.url, "gcs.anonymous": True})
    model = pb.load(gcs / "m.onnx", runtime=runtime)
    gcs_double.forget()
    pickle.dumps(model)
    assert gcs_double.log() == []


@pytest.mark.parametrize("scheme", ["file", "gs"])
def test_workers_never_run_the_new_weights(python, gcs, gcs_double, tmp_path, scheme):
    place = Place(gcs if scheme == "gs" else tmp_path)
    for name, content in files_of(2, external=True).items():
        place.put(name, content)
    (tmp_path / "main.py").write_text("""
import multiprocessing, sys, numpy as np, plugbay as pb
def work(sent=None):
    try:
        return (sent or model).run(np.ones(1 << 15))["y"][-1]
    except OSError as error:
        return "changed" if "has changed" in str(error) else error
if __name__ == "__main__":
    model = pb.load(sys.argv[1] + "/m.onnx")
    pb.Files().write(sys.argv[1] + "/w.bin", np.full(1 << 15, 3, "f4").tobytes())
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(work))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(work, [model]))
""")
    shown = python.using(gcs.variables(gcs_double.url))("main.py", place.uri).stdout
    assert shown.split() == ["changed" if scheme == "gs" else "2.0", "changed"]


def test_a_reader_goes_on_only_in_the_content_that_it_had(store):
    place, root, runtime = store
    place.put("f", b"0123456789")
    if place.scheme == "file":
        os.utime(place.root / "f", (1, 1))
    file = pb.Files(runtime).open(f"{root}/f", "rb")
    file.read(4)
    assert sent(file).read() == b"456789"
    place.put("f", b"9876543210")
    refused = sent(file)
    with pytest.raises(OSError, match="has changed"):
        refused.read()


def test_a_local_reader_takes_a_copy_of_its_file_and_reports_none_when_it_is_used(tmp_path):
    (tmp_path / "f").write_bytes(b"data")
    file = pb.Files().open(tmp_path / "f", "rb")
    (tmp_path / "f").unlink()
    refused = sent(file)
    with pytest.raises(FileNotFoundError):
        refused.read()
    (tmp_path / "f").write_bytes(b"data")
    assert sent(file).read() == b"data"
