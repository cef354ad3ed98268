"""What an exported model is made from, and those of full size. Needs torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import timm
import torch
import transformers

Sample = dict[str, torch.Tensor]


class Example(NamedTuple):
    module: torch.nn.Module
    # A size that differs between samples is exported as dynamic. The first has none that is 1.
    samples: list[Sample]
    outputs: Sequence[str]


class Call(torch.nn.Module):  # type: ignore[misc]
    """`function(model, *inputs)`, as a module."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(self.model, *inputs)


def images(model: torch.nn.Module, *shapes: Sequence[int]) -> Example:
    samples = [{"pixels": torch.randn(*shape)} for shape in shapes]
    return Example(Call(model, lambda model, x: model(x)), samples, ["logits"])


def tokens(batch: int, length: int, vocabulary: int) -> Sample:
    """Token ids, and a mask that hides the end of every row but the first."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length - length // 4 :] = 0
    return {"input_ids": torch.randint(3, vocabulary, (batch, length)), "attention_mask": mask}


def resnet18() -> Example:
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return images(model, (2, 3, 224, 224), (1, 3, 224, 224))


def mobilenetv2() -> Example:
    """With random weights, and the statistics that they give, so that no layer fades or grows."""
    model = timm.create_model("mobilenetv2_100", bn_momentum=1.0)
    model(torch.randn(8, 3, 224, 224))
    return images(model, (2, 3, 224, 224), (1, 3, 224, 224))


def tagger() -> Example:
    """Two layers of LSTM in both directions, with random weights."""

    def forward(layers: torch.nn.ModuleList, ids: torch.Tensor) -> Any:
        return layers[2](layers[1](layers[0](ids))[0])

    lstm = torch.nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True)
    layers = torch.nn.ModuleList([torch.nn.Embedding(5000, 256), lstm, torch.nn.Linear(512, 17)])
    samples = [{"input_ids": tokens(*size, 5000)["input_ids"]} for size in [(2, 9), (1, 100)]]
    return Example(Call(layers, forward), samples, ["tags"])


def distilgpt2() -> Example:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    module = Call(model, lambda m, ids, mask: m(ids, attention_mask=mask, use_cache=False).logits)
    return Example(module, [tokens(2, 12, 50257), tokens(1, 64, 50257)], ["logits"])
