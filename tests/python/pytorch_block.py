"""Writes a transformer block of PyTorch's, its inputs and its gradients to the working folder."""

import torch
from safetensors.torch import save_file


def main() -> None:
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(
        16, 4, 32, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )
    for parameter in block.parameters():
        torch.nn.init.uniform_(parameter, -0.6, 0.6)
    x, seed = torch.randn(2, 5, 16, requires_grad=True), torch.randn(2, 5, 16)
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    output = block(x, later)
    output.backward(seed)

    sources = {"x": x, **dict(block.named_parameters())}
    given = {name: tensor.detach() for name, tensor in sources.items()}
    save_file({**given, "later": later, "seed": seed}, "inputs.safetensors")
    gradients = {name: tensor.grad.contiguous() for name, tensor in sources.items()}
    save_file({**gradients, "output": output.detach()}, "expected.safetensors")
    # The optimiser would fold the weights' transposes, and so rename them.
    torch.onnx.export(
        block, (x, later), "model.onnx", input_names=["x", "later"], optimize=False, verbose=False
    )


if __name__ == "__main__":
    main()
