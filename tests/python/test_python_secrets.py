"""Signed URLs and secret options stay out of what the package shows, and out of its pickles."""

import copy
import pickle
from pathlib import Path

import pytest

import plugbay as pb
from cloud_servers import AWS_SECRET
from command import ROOT
from places import Place
from plugbay.fsspec import FileSystem
from web_site import Site

SECRET = "hunter2hunter2"
MODEL = ROOT / "examples/digits/model.onnx"


@pytest.fixture
def signed(serve):
    """The signed URL of a model."""
    return f"{serve(Site(MODEL.parent)).url}/model.onnx?sig={SECRET}"


def round_trip(thing):
    sent = pickle.dumps(thing)
    assert SECRET.encode() not in sent and AWS_SECRET.encode() not in sent
    return pickle.loads(sent)


def test_no_repr_shows_a_signed_url(signed, tmp_path):
    files, heard, fs = pb.Files(), [], FileSystem()
    files.copy(signed, tmp_path / "copy", progress=heard.append)
    entry, text, model = files.stat(signed), files.open(signed), pb.load(signed)
    things = [heard, entry, text, text.buffer, model, fs.info(signed)]
    for thing in [*things, fs.open(signed, "r"), fs.open(signed, cache_type="bytes")]:
        assert "model.onnx?..." in repr(thing) and SECRET not in f"{thing} {thing!r}"
    assert entry.uri == text.name == heard[0].source == model.uri == signed
    # Dask and fsspec tell their arguments apart by reprs.
    assert repr(entry.uri) == repr(fs.info(signed)["name"]) == repr(signed)
    assert files.read(entry.uri) == MODEL.read_bytes()


def test_a_mistyped_url_is_not_shown_either(signed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mistyped in [
        Path(signed),
        Path(signed).absolute(),
        f" {signed}",
        signed.replace(":", "", 1),
    ]:
        for call in [pb.Files().read, pb.load, FileSystem().cat_file]:
            with pytest.raises((ValueError, FileNotFoundError), match=r"onnx\?\.\.\.") as raised:
                call(mistyped)
            assert SECRET not in str(raised.value)


def test_a_pickle_holds_a_signed_url_only_when_asked(signed):
    files = pb.Files()
    model, reader, entry = round_trip(
        (pb.load(signed), files.open(signed, "rb"), files.stat(signed))
    )
    for use in [lambda: model.inputs, lambda: reader.read(), lambda: files.read(entry.uri)]:
        with pytest.raises(PermissionError, match="pickle_secrets=True"):
            use()
    assert copy.deepcopy(files.open(signed, "rb")).read() == MODEL.read_bytes()

    runtime = pb.Runtime(pickle_secrets=True)
    sent = pickle.dumps((pb.load(signed, runtime=runtime), pb.Files(runtime).open(signed, "rb")))
    model, reader = pickle.loads(sent)
    assert model.inputs[0].name == "images" and reader.read() == MODEL.read_bytes()
    assert pickle.loads(pickle.dumps(pb.Files(runtime).stat(signed))).uri == signed


@pytest.mark.parametrize("way", ["runtime", "files", "fsspec"])
def test_a_pickle_without_its_secret_options_does_not_act_as_anyone_else(s3, monkeypatch, way):
    s3.put("f", b"data")
    options = Place(s3).options
    # These would serve, if the runtime looked for them.
    for name, value in s3.variables().items():
        monkeypatch.setenv(name, value)

    def reading(**asked):
        if way == "fsspec":
            return FileSystem("s3", **options, **asked).cat_file
        if way == "files":
            return pb.Files(pb.Runtime(**asked)).with_options("s3", **options).read
        named = {f"object-store.s3.{key}": value for key, value in options.items()}
        return pb.Files(pb.Runtime(options=named, **asked)).read

    with pytest.raises(PermissionError, match=r"s3\.access_key_id.*pickle_secrets=True"):
        round_trip(reading())(s3 / "f")
    assert copy.deepcopy(reading())(s3 / "f") == b"data"
    assert pickle.loads(pickle.dumps(reading(pickle_secrets=True)))(s3 / "f") == b"data"


def test_what_needs_no_secret_works_without_it(signed, gcs):
    options = {"object-store.s3.session_token": SECRET, "gcs.token": SECRET}
    runtime = pb.Runtime(
        options=options | {"object-store.az.endpoint": f"http://a:{SECRET}@127.0.0.1"}
    )
    model = pb.load(MODEL, runtime=runtime)
    tensor, model, files = round_trip((pb.ones(2, device=model.device), model, pb.Files(runtime)))
    assert tensor.tolist() == [1, 1] and model.inputs[0].name == "images"
    assert files.read(signed) == MODEL.read_bytes()
    gcs.put("f", b"data")
    assert files.with_options("gs", endpoint=gcs.server, token="another").read(gcs / "f") == b"data"


def test_fsspecs_json_leaves_secrets_out_when_asked():
    assert SECRET not in FileSystem("gs", token=SECRET).to_json(include_password=False)


def test_a_model_that_moves_to_another_runtime_leaves_the_firsts_secrets_behind():
    options = {"object-store.s3.secret_access_key": "hunter2"}
    runtime = pb.Runtime(pickle_secrets=True, options=options)
    model = pb.load(ROOT / "examples/digits/model.onnx", runtime=runtime)
    assert b"hunter2" in pickle.dumps(model)
    assert b"hunter2" not in pickle.dumps(model.to(pb.device("cpu:0")))
