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


def with_cache(model: Any, ids: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """`rest` is the mask, the positions, and each layer's keys and values, which come back too."""
    mask, positions, *past = rest
    cache = transformers.DynamicCache(config=model.config)
    for layer, (keys, values) in zip(
        cache.layers, zip(past[::2], past[1::2], strict=True), strict=False
    ):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    logits = model(ids, mask, positions, past_key_values=cache, use_cache=True).logits
    return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def cache_of(config: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    shape = (batch, config.num_key_value_heads, length, config.head_dim)
    return {f"past{i}": torch.randn(shape).half() for i in range(2 * config.num_hidden_layers)}


def llama(tiny: bool) -> Example:
    """Llama 3.2 1B's sizes, with its cache as inputs and outputs."""
    sizes = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
    sizes |= {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
    if tiny:
        sizes |= TINY | {
            "intermediate_size": 96,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
        }
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    samples = [
        tokens(batch, new, config.vocab_size)
        | {"attention_mask": torch.ones(batch, old + new, dtype=torch.int64)}
        | {"position_ids": torch.arange(old, old + new).repeat(batch, 1)}
        | cache_of(config, batch, old)
        for batch, new, old in [(2, 40, 5), (1, 1, 300)]
    ]
    outputs = ["y", *(f"present{i}" for i in range(2 * config.num_hidden_layers))]
    return Example(Call(transformers.LlamaForCausalLM(config), with_cache), samples, outputs)


def resnet(name: str, tiny: bool) -> Example:
    # By default the last scale of each block is 0, which would hide the block's convolutions.
    model = timm.create_model(name, zero_init_last=False)
    module = Call(model, lambda m, x: m(x.to(m.conv1.weight.dtype)).float())
    side = 32 if tiny else 224
    return Example(module, [{"pixels": torch.randn(n, 3, side, side)} for n in (2, 1)], ["y"])


ARCHITECTURES: dict[str, Callable[[bool], Example]] = {
    "bert": encoder,
    "minilm": functools.partial(
        encoder, num_hidden_layers=6, hidden_size=384, intermediate_size=1536
    ),
    "distilgpt2": distilgpt2,
    "llama": llama,
    "resnet18": functools.partial(resnet, "resnet18"),
    "resnet50": functools.partial(resnet, "resnet50"),
}
NAMES = [
    *("llama-f16", "bert-f32", "bert-f16", "minilm-f32", "distilgpt2-f32", "distilgpt2-f16"),
    *("resnet18-f32", "resnet18-f16", "resnet50-f16"),
]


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
                y = module(*(x.float() if x.is_floating_point() else x for x in sample.values()))
            y = (y[0] if isinstance(y, tuple) else y).numpy()
            np.savez(folder / f"expected-{index}.npz", y=y, tolerance=tolerance)
        folder.rename(job.work / "exported" / name)
        job.report(name, "ok", f"by {exporter}, in PyTorch {torch.__version__}")


def export(job: Job) -> None:
    (job.work / "exported").mkdir()
    at_once = min(len(NAMES), cores())
    # Forked workers start with the slow imports done.
    with multiprocessing.get_context("fork").Pool(at_once) as pool:
        pool.starmap(export_one, [(job, name, cores() // at_once) for name in NAMES], chunksize=1)
