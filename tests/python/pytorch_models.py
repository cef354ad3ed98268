"""What an exported model is made from, and two with their published weights. Needs torch."""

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


def distilgpt2() -> Example:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    module = Call(model, lambda m, ids, mask: m(ids, attention_mask=mask, use_cache=False).logits)
    return Example(module, [tokens(2, 12, 50257), tokens(1, 64, 50257)], ["logits"])
