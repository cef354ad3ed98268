"""A safetensors index loads wherever a tensor file does, from the shards that are beside it."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save

import onnx_models as models
import plugbay as pb
from places import Place

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
TENSORS = {"a": np.float32([1, 2]), "b": np.int64([[3]]), "c": np.float16([4, 5, 6])}
WEIGHT_MAP = {"a": FIRST, "b": SECOND, "c": FIRST}


def checkpoint(note=600, **changes):
    """Its files by name, laid out as transformers saves them."""
    index = {"metadata": {"total_size": 22, "note": "x" * note}, "weight_map": WEIGHT_MAP | changes}
    shards = {
        shard: save({name: it for name, it in TENSORS.items() if WEIGHT_MAP[name] == shard})
        for shard in (FIRST, SECOND)
    }
    return {INDEX: json.dumps(index, indent=2).encode(), **shards}


def put(place, files):
    for name, content in files.items():
        place.put(name, content)
    return place / INDEX


def assert_whole(loaded):
    assert loaded.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        assert_array_equal(loaded[name].numpy(), array, strict=True)


def test_it_loads_on_any_scheme(place):
    runtime = pb.Runtime(options={f"gcs.{key}": it for key, it in place.options.items()})
    assert_whole(pb.load_checkpoint(put(place, checkpoint()), runtime=runtime))


def test_its_map_may_follow_long_metadata(tmp_path):
    for name, content in checkpoint(note=50_000).items():
        (tmp_path / name).write_bytes(content)
    assert_whole(pb.load_checkpoint(tmp_path / INDEX))


def test_the_command_reads_all_of_it_or_only_one_tensors_shard(plugbay, tmp_path):
    put(Place(tmp_path), checkpoint())
    models.save(models.identity(TENSORS), tmp_path / "all.onnx")
    models.save(models.identity({"b": TENSORS["b"]}), tmp_path / "one.onnx")
    assert_array_equal(plugbay.run("all.onnx", {}, "--input", INDEX).outputs["c_out"], [4, 5, 6])
    (tmp_path / FIRST).unlink()
    assert plugbay.run("one.onnx", {}, "--input", f"b={INDEX}").outputs["b_out"] == 3
    message = plugbay.fails("run", "all.onnx", "--input", INDEX)
    assert FIRST in message and "keep every shard beside the index" in message
    models.save(models.identity({"d": TENSORS["b"]}), tmp_path / "other.onnx")
    assert 'no tensor named "d"' in plugbay.fails("run", "other.onnx", "--input", f"d={INDEX}")
    assert "is the index of a sharded" in plugbay.fails("inspect", INDEX)


def test_it_loads_through_the_links_of_a_hugging_face_cache(tmp_path):
    repository = tmp_path / "models--owner--name"
    snapshot = repository / "snapshots/0123"
    snapshot.mkdir(parents=True)
    for number, (name, content) in enumerate(checkpoint().items()):
        Place(repository).put(f"blobs/{number}", content)
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_whole(pb.load_checkpoint(snapshot / INDEX))


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("../{}", "climbs out"), ("/{}", "absolute"), ("gs://b/{}", "scheme"), ("link", "leads out")],
)
def test_a_shard_elsewhere_is_refused(tmp_path, shard, cause):
    put(Place(tmp_path), checkpoint())
    index = put(Place(tmp_path / "inner"), checkpoint(b=shard.format(SECOND)))
    (tmp_path / "inner/link").symlink_to(tmp_path / SECOND)
    with pytest.raises(ValueError, match=cause):
        pb.load_checkpoint(index)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (checkpoint(d=SECOND), f'{SECOND}: lacks the tensor "d"'),
        (checkpoint(a=SECOND, b=FIRST), f'{FIRST}: lacks the tensor "b"'),
        (checkpoint(b=INDEX), "not a .safetensors shard"),
        (checkpoint(b=7), "damaged .safetensors index"),
        (checkpoint() | {INDEX: checkpoint()[INDEX][:-9]}, "damaged .safetensors index"),
        (checkpoint() | {SECOND: checkpoint()[SECOND][:-1]}, f"{SECOND}: is cut off"),
        (checkpoint() | {SECOND: b"version https://git-lfs"}, f"{SECOND}: is a Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_with_it_is_named(tmp_path, files, message):
    with pytest.raises((OSError, ValueError), match=message):
        pb.load_checkpoint(put(Place(tmp_path), files))
