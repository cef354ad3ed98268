"""Exports well-known architectures with random weights, each with PyTorch's own results."""

import functools
import importlib.util
import multiprocessing
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers

from job import Job, cores
from pytorch_models import Call, Example, tokens
from pytorch_onnx import write

DTYPES = {"f32": torch.float32, "f16": torch.float16}
# As a share of the largest output: 1,000 roundings in float32, which also adds up in that type,
# and 30 in float16.
TOLERANCES = {"f32": 1000 * 2.0**-24, "f16": 30 * 2.0**-11}
TINY = {"num_hidden_layers": 1, "hidden_size": 48, "vocab_size": 300}


def encoder(tiny: bool, **sizes: int) -> Example:
    """BERT-base, unless sizes are given."""
    config = transformers.BertConfig(**(sizes | (TINY | {"intermediate_size": 96} if tiny else {})))
    model = transformers.BertModel(config, add_pooling_layer=False)
    module = Call(model, lambda m, ids, mask: m(ids, attention_mask=mask).last_hidden_state.float())
    return Example(module, [tokens(n, 128, config.vocab_size) for n in (3, 1)], ["y"])


def distilgpt2(tiny: bool) -> Example:
    config = transformers.GPT2Config(**(TINY if tiny else {"n_layer": 6}))
    model = transformers.GPT2LMHeadModel(config)
    module = Call(
        model, lambda m, ids, mask: m(ids, attention_mask=mask, use_cache=False).logits.float()
    )
    return Example(module, [tokens(n, 64, config.vocab_size) for n in (2, 1)], ["y"])


def resnet18(tiny: bool) -> Example:
    # By default the last scale of each block is 0, which would hide the block's convolutions.
    model = timm.create_model("resnet18", zero_init_last=False)
    module = Call(model, lambda m, x: m(x.to(m.conv1.weight.dtype)).float())
    side = 32 if tiny else 224
    return Example(module, [{"pixels": torch.randn(n, 3, side, side)} for n in (2, 1)], ["y"])


ARCHITECTURES: dict[str, Callable[[bool], Example]] = {
    "bert": encoder,
    "minilm": functools.partial(
        encoder, num_hidden_layers=6, hidden_size=384, intermediate_size=1536
    ),
    "distilgpt2": distilgpt2,
    "resnet18": resnet18,
}
NAMES = "bert-f32 bert-f16 minilm-f32 distilgpt2-f32 distilgpt2-f16 resnet18-f32 resnet18-f16"


def make(name: str, tiny: bool) -> Example:
    """The same weights in every process."""
    architecture, dtype = name.split("-")
    torch.manual_seed(0)
    example = ARCHITECTURES[architecture](tiny)
    with torch.no_grad():
        # Biases start as 0 and scales as 1, with which a wrong one would go unseen.
        for weight in example.module.parameters():
            if weight.dim() == 1:
                weight += 0.05 * torch.randn_like(weight)
    example.module.eval().to(DTYPES[dtype])
    return example


def write_somehow(example: Example, folder: Path) -> str:
    """Gives the name of the exporter that worked."""
    if importlib.util.find_spec("onnxscript"):
        try:
            write(example, "dynamo", folder)
            return "dynamo"
        except Exception:
            traceback.print_exc()
    # This exporter writes PyTorch's fused attention with mixed float types, which ONNX forbids.
    if isinstance(model := example.module.model, transformers.PreTrainedModel):
        model.set_attn_implementation("eager")
    write(example, "torchscript", folder)
    return "torchscript"


def export_one(job: Job, name: str, threads: int) -> None:
    with job.attempt(name):
        torch.set_num_threads(threads)
        example, folder = make(name, job.rehearsal), job.work / "exporting" / name
        folder.mkdir(parents=True)
        exporter = write_somehow(example, folder)
        # The reference is computed on the CPU, in float32, from the same rounded weights.
        module: Any = example.module.eval().float()
        tolerance = TOLERANCES[name.split("-")[1]]
        for index, sample in enumerate(example.samples):
            with torch.no_grad():
                y = module(*sample.values()).numpy()
            np.savez(folder / f"expected-{index}.npz", y=y, tolerance=tolerance)
        folder.rename(job.work / "exported" / name)
        job.report(name, "ok", f"by {exporter}, in PyTorch {torch.__version__}")


def export(job: Job) -> None:
    (job.work / "exported").mkdir()
    names = NAMES.split()
    at_once = min(len(names), cores())
    # Forked workers start with the slow imports done.
    with multiprocessing.get_context("fork").Pool(at_once) as pool:
        pool.starmap(export_one, [(job, name, cores() // at_once) for name in names], chunksize=1)
