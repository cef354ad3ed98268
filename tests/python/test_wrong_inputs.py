"""An input that does not fit the model gets a message with what was expected and what was given."""

import numpy as np
import pytest

import onnx_models as models

IDS = np.ones((2, 4), np.int64)


@pytest.fixture
def refusal(plugbay, tmp_path):
    declared = ("i8", ["batch", 4])
    inputs = {"input_ids": declared, "attention_mask": declared}
    nodes = [models.node("Mul", "input_ids attention_mask", "y")]
    models.save(models.model(nodes, inputs, ["y"]), tmp_path / "model.onnx")

    def refuse(*args):
        message = plugbay.fails("run", "model.onnx", "--output", "out.npz", *args)
        assert not (tmp_path / "out.npz").exists()
        return message

    return refuse


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input_ids": IDS}, ["attention_mask", "int64[batch, 4]"]),
        ({"input_ids": IDS, "atention_mask": IDS}, ["atention_mask", "attention_mask"]),
        ({"input_ids": IDS.astype("i4"), "attention_mask": IDS}, ["input_ids", "int64", "int32"]),
        ({"input_ids": IDS[0], "attention_mask": IDS}, ["input_ids", "[batch, 4]", "[4]"]),
        ({"input_ids": IDS[:, :3], "attention_mask": IDS}, ["input_ids", "[batch, 4]", "[2, 3]"]),
        ({"input_ids": IDS, "attention_mask": np.ones((3, 4), "i8")}, ["2", "3"]),
    ],
    ids=["missing", "misspelt", "dtype", "rank", "size", "two batch sizes"],
)
def test_arrays_that_do_not_fit_are_described(refusal, tmp_path, arrays, words):
    np.savez(tmp_path / "inputs.npz", **arrays)
    message = refusal("--input", "inputs.npz")
    assert [word for word in words if word not in message] == [], message


def test_with_no_inputs_every_one_is_listed(refusal):
    message = refusal()
    assert "input_ids" in message
    assert "attention_mask" in message


def test_a_misspelt_name_on_the_command_line_is_corrected(refusal, tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    message = refusal("--input", "input_id=ids.npy", "--input", "attention_mask=ids.npy")
    assert 'did you mean "input_ids"' in message


def test_a_nameless_array_is_not_guessed_among_several_inputs(refusal, tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    message = refusal("--input", "ids.npy")
    assert "ids.npy" in message
    assert "input_ids" in message
