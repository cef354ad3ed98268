"""Exports a small Llama as optimum does SmolLM2. Runs with torch, and optimum's own transformers.

python optimum_export.py FOLDER sdpa|eager
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from optimum.exporters.onnx import onnx_export_from_model


def main() -> None:
    folder, attention = Path(sys.argv[1]), sys.argv[2]
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(attn_implementation=attention, initializer_range=0.2, **sizes, **heads)
    model = hf.LlamaForCausalLM(config).eval()
    # optimum would merge equal weights, such as gains that are all 1.
    for weight in model.state_dict().values():
        weight += torch.rand_like(weight) / 8
    options = {"do_validation": False, "no_post_process": True}
    onnx_export_from_model(model, folder, task="text-generation-with-past", **options)

    random = np.random.default_rng(0)
    for index, (batch, new, old) in enumerate([(2, 6, 0), (1, 1, 9)]):
        mask = np.ones((batch, old + new), np.int64)
        # Padding on the left leaves the first rows with no key to see.
        mask[1:, :2] = 0
        names = [f"past_key_values.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
        np.savez(
            folder / f"inputs-{index}.npz",
            allow_pickle=False,
            input_ids=random.integers(3, 99, (batch, new)),
            attention_mask=mask,
            position_ids=np.tile(np.arange(old, old + new), (batch, 1)),
            **{name: random.standard_normal((batch, 2, old, 8), np.float32) for name in names},
        )


if __name__ == "__main__":
    main()
