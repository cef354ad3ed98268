"""Runs a language model with its cache, token by token, in Plugbay or in ONNX Runtime.

Each session imports its own runtime, so that a process which measures memory has only one.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAST, PRESENT = "past_key_values.", "present."
# The genai builder leaves the width of a head open. Every model here has this one.
WIDTH = 64


class State(NamedTuple):
    length: int
    cache: dict[str, Any]


def request(new: Sequence[int], past: int, positions: bool) -> dict[str, NDArray[Any]]:
    """The inputs other than the cache, for `new` tokens after `past` others."""
    total = past + len(new)
    inputs = {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
    return inputs | ({"position_ids": np.arange(past, total)[None]} if positions else {})


def first_length(model: Path, past: str) -> int:
    """A sliding cache has room for its window from the start. Any other starts empty."""
    config = model.with_name("genai_config.json")
    decoder = json.loads(config.read_bytes())["model"]["decoder"] if config.exists() else {}
    sliding = decoder.get("sliding_window", {"layers": []})
    return int(sliding["window_size"]) if int(past.split(".")[1]) in sliding["layers"] else 0


class Session(ABC):
    def __init__(
        self, model: Path, inputs: Sequence[tuple[str, Any, Any]], outputs: Sequence[str]
    ) -> None:
        """`inputs` are names, dtypes and shapes."""
        self.positions = any(name == "position_ids" for name, _, _ in inputs)
        self.pasts = [name.replace(PRESENT, PAST) for name in outputs[1:]]
        past = [it for it in inputs if it[0].startswith(PAST)]
        cache = {
            name: np.zeros((1, shape[1], first_length(model, name), WIDTH), dtype)
            for name, dtype, shape in past
        }
        self.state = State(0, cache)

    @abstractmethod
    def run(self, inputs: dict[str, Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        """The last token's logits, and the new cache."""

    def predict(self, tokens: Sequence[int]) -> NDArray[Any]:
        length, cache = self.state
        logits, presents = self.run(request(tokens, length, self.positions) | cache)
        self.state = State(length + len(tokens), dict(zip(self.pasts, presents, strict=True)))
        return logits

    def generate(self, prompt: Sequence[int], count: int) -> list[int]:
        """The likeliest tokens."""
        tokens = [int(self.predict(prompt).argmax())]
        while len(tokens) < count:
            tokens.append(int(self.predict(tokens[-1:]).argmax()))
        return tokens


class PlugbaySession(Session):
    def __init__(self, model: Path, threads: int) -> None:
        import plugbay

        self.model = plugbay.load(model, runtime=plugbay.Runtime(threads=threads))
        inputs = [(it.name, it.dtype, it.shape) for it in self.model.inputs]
        super().__init__(model, inputs, [it.name for it in self.model.outputs])

    def run(self, inputs: dict[str, Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        logits, *presents = self.model(**inputs)
        return logits[0, -1].numpy(), presents


class OrtSession(Session):
    """Its outputs go back in as arrays, which it does not copy."""

    def __init__(self, model: Path, threads: int) -> None:
        from ort import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        dtypes = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        inputs = [(it.name, dtypes.get(it.type), it.shape) for it in self.session.get_inputs()]
        super().__init__(model, inputs, [it.name for it in self.session.get_outputs()])

    def run(self, inputs: dict[str, Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        logits, *presents = self.session.run(None, inputs)
        return logits[0, -1], presents


class SharedCacheSession(OrtSession):
    """Each past and its present are one buffer with room for `capacity` tokens, bound once."""

    def __init__(self, model: Path, threads: int, capacity: int) -> None:
        from ort import onnxruntime

        super().__init__(model, threads)
        self.binding, self.buffers = self.session.io_binding(), []
        for name, empty in self.state.cache.items():
            buffer = np.zeros((*empty.shape[:2], capacity, WIDTH), empty.dtype)
            self.buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(buffer))
            self.binding.bind_ortvalue_input(name, self.buffers[-1])
            self.binding.bind_ortvalue_output(name.replace(PAST, PRESENT), self.buffers[-1])
        self.vocabulary = self.session.get_outputs()[0].shape[-1]

    def run(self, inputs: dict[str, Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        for name in ("input_ids", "attention_mask"):
            self.binding.bind_cpu_input(name, inputs[name])
        logits = np.empty((*inputs["input_ids"].shape, self.vocabulary), np.float32)
        self.binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self.session.run_with_iobinding(self.binding)
        return logits[0, -1], self.buffers
