"""Streams SmolLM2's answers, on any device. The cache of keys and values stays on that device."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import plugbay

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


class Chat:
    def __init__(self, folder: Path, device: str, strict: bool) -> None:
        self.model = plugbay.load(folder / "model.onnx", device, strict=strict)
        self.tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
        self.start, self.end = self.tokenizer.encode("<|im_start|><|im_end|>").ids
        self.cache: dict[str, Any] = {}
        for value in self.model.inputs:
            if value.name.startswith("past_key_values.") and value.shape:
                _, heads, _, width = value.shape
                if not isinstance(width, int):  # The genai builder states it in a file of its own.
                    config = json.loads((folder / "genai_config.json").read_bytes())
                    width = config["model"]["decoder"]["head_size"]
                self.cache[value.name] = np.zeros((1, int(heads or 0), 0, int(width)), value.dtype)
        # How many tokens the cache holds, and those that come next.
        self.length, self.pending = 0, self.turn("system", SYSTEM)

    def encode(self, text: str) -> list[int]:
        """What a user types is text, even if it spells one of the model's markers."""
        return list(self.tokenizer.encode(text, encode_special_tokens=True).ids)

    def turn(self, role: str, text: str) -> list[int]:
        return [self.start, *self.encode(f"{role}\n{text}"), self.end, *self.encode("\n")]

    def predict(self) -> int:
        """Adds the pending tokens to the cache, and gives the likeliest one after them."""
        length = self.length + len(self.pending)
        inputs = {"input_ids": [self.pending], "attention_mask": np.ones((1, length), np.int64)}
        if any(value.name == "position_ids" for value in self.model.inputs):
            inputs["position_ids"] = np.arange(self.length, length)[None]
        results = self.model(**inputs, **self.cache)
        outputs = {value.name: it for value, it in zip(self.model.outputs, results, strict=True)}
        self.cache = {it: outputs[it.replace("past_key_values", "present")] for it in self.cache}
        self.length, self.pending = length, []
        return int(outputs["logits"][0, -1].numpy().argmax())

    def answer(self, question: str, most: int) -> Iterator[str]:
        self.pending += [*self.turn("user", question), self.start, *self.encode("assistant\n")]
        text = self.tokenizer.decode_stream()
        for _ in range(most):
            if (token := self.predict()) == self.end:
                break
            self.pending = [token]
            yield text.step(token) or ""
        self.pending += [self.end, *self.encode("\n")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has model.onnx and tokenizer.json")
    parser.add_argument("questions", nargs="*", help="by default, each line of the input")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plugin", action="append", default=[], help="a plugin's file")
    parser.add_argument("--strict", action="store_true", help="forbid fallback to the CPU")
    parser.add_argument("--max-tokens", type=int, default=256, help="for each answer")
    args = parser.parse_intermixed_args()
    try:
        for plugin in args.plugin:
            plugbay.load_plugin(plugin)
        chat = Chat(args.folder, args.device, args.strict)
        for question in args.questions or filter(None, map(str.strip, sys.stdin)):
            for piece in chat.answer(question, args.max_tokens):
                print(piece, end="", flush=True)
            print()
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        sys.exit(f"chat: {error}")


if __name__ == "__main__":
    main()
