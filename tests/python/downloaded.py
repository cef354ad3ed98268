"""The kinds of file that people download, each made once under `.tools/models/downloaded`.

The tools that wrote those on the hub make them: optimum, the genai builder, and ONNX Runtime's
optimisers and quantisers. A name is MODEL-KIND.
"""

import shutil
from pathlib import Path

import numpy as np

import minilm
import smollm2
from command import TOOLS, Arrays
from decoders import OrtSession, request
from exported import OPTIMUM, Exported, export, run_beside_torch, whole

FOLDER = TOOLS / "models/downloaded"
ORT = ["onnxruntime==1.32.0"]
GENAI = [*ORT, "onnxruntime-genai==0.18.0"]

# The architectures that each kind is tried on. `int4` is the genai builder's.
KINDS = {
    "float16": ("minilm", "resnet18", "smollm2"),
    "dynamic": ("minilm", "distilgpt2", "tagger"),
    "qdq": ("resnet18", "mobilenetv2", "minilm"),
    "qoperator": ("resnet18", "mobilenetv2", "minilm"),
    "q4": ("minilm", "smollm2"),
    "q4f16": ("minilm", "smollm2"),
    "int4qdq": ("minilm", "smollm2"),
    "optimized": ("minilm", "distilgpt2"),
    "extended": ("minilm", "resnet18", "distilgpt2"),
    "int4": ("smollm2", "gemma2", "qwen2"),
}
NAMES = [f"{model}-{kind}" for kind, models in KINDS.items() for model in models]
DECODERS = ("smollm2", "gemma2", "qwen2")


def downloaded(name: str) -> Exported:
    """A file and its samples, of which the last is a usual request."""
    model, kind = name.split("-")
    if kind == "float32" and model not in (*DECODERS, "minilm"):
        return export(model, "torchscript" if model == "tagger" else "dynamo")
    with whole(FOLDER / name) as folder:
        if folder:
            for index, sample in enumerate(make(model, kind, folder / "model.onnx")):
                np.savez(folder / f"inputs-{index}.npz", allow_pickle=False, **sample)
    return Exported(FOLDER / name)


def make(model: str, kind: str, target: Path) -> list[Arrays]:
    if model == "minilm" and kind in ("float32", "dynamic"):
        hub = minilm.fetch()
        shutil.copyfile(hub.model if kind == "float32" else hub.quantized, target)
        return [hub.inputs(minilm.SENTENCES[:4]), hub.inputs([minilm.PASSAGE], 128)]
    if kind in ("float32", "int4"):
        return make_decoder(model, kind, target)
    base, step = ("q4", "float16") if kind == "q4f16" else ("float32", kind)
    source = downloaded(f"{model}-{base}")
    samples = sorted(source.folder.glob("inputs-*.npz"))
    run_beside_torch(ORT, "ort_tools.py", step, source.model, target, *samples)
    narrow = {np.dtype(np.float32): np.float16} if step == "float16" else {}
    return [
        {name: array.astype(narrow.get(array.dtype, array.dtype)) for name, array in sample.items()}
        for sample in source.samples()
    ]


def make_decoder(model: str, kind: str, target: Path) -> list[Arrays]:
    """Its samples are a token after the cache that ONNX Runtime made of a prompt, and a prompt."""
    exporter, packages = ("optimum", OPTIMUM) if kind == "float32" else ("genai", GENAI)
    checkpoint = smollm2.checkpoint()
    source = checkpoint if model == "smollm2" else model
    run_beside_torch(packages, "decoder_export.py", exporter, source, target.parent, checkpoint)
    session, tokens = OrtSession(target, 1), smollm2.tokens(64)
    prompt = request(tokens, 0, session.positions) | session.state.cache
    session.predict(tokens[:40])
    return [request(tokens[40:41], 40, session.positions) | session.state.cache, prompt]
