"""Exports a language model with its cache. Runs with torch, and the exporter's own packages.

python decoder_export.py optimum|genai CHECKPOINT FOLDER TOKENIZER

The checkpoint is a folder, or one of the small architectures below, with random weights and the
tokenizer of the last folder.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf

SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 49152}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# Gemma 2 has a local window, capped scores and GELU. Qwen 2 has biases on Q, K and V.
SMALL = {"gemma2": {"sliding_window": 16, "query_pre_attn_scalar": 64}, "qwen2": {}}


def save_small(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, initializer_range=0.05, **SIZES, **HEADS, **SMALL[name])
    model = hf.AutoModelForCausalLM.from_config(config)
    for weight in model.state_dict().values():
        if weight.min() == weight.max():
            weight += torch.rand_like(weight) / 8
    model.save_pretrained(folder)


def by_optimum(checkpoint: Path, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(str(checkpoint), folder, task="text-generation-with-past", do_validation=False)


def by_genai(checkpoint: Path, folder: Path, scratch: Path) -> None:
    places = ["-i", str(checkpoint), "-o", str(folder), "-c", str(scratch / "cache")]
    sys.argv[1:] = [*places, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__", alter_sys=True)


def main() -> None:
    exporter, name, folder, tokenizer = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch if name in SMALL else name)
        if name in SMALL:
            save_small(name, checkpoint)
            hf.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(checkpoint)
        if exporter == "optimum":
            by_optimum(checkpoint, Path(folder))
        else:
            by_genai(checkpoint, Path(folder), Path(scratch))


if __name__ == "__main__":
    main()
