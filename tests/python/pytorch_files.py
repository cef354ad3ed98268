"""Saves tensors as PyTorch users do, into the working folder. Runs in an environment with torch."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


def main() -> None:
    torch.manual_seed(0)
    values = (torch.rand(2, 3, 4) * 100).relu() * (torch.rand(2, 3, 4) > 0.3)
    tensors = {name: values.to(getattr(torch, name)).clone() for name in DTYPES.split()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(2, 0, 3)}
    save_file(tensors, "tensors.safetensors", metadata={"format": "pt"})
    read_back = load_file("tensors.safetensors")
    np.savez("as-float64.npz", **{name: t.double().numpy() for name, t in read_back.items()})

    np.save("transposed.npy", values[0].T.numpy())
    torch.save(tensors, "zipped.pt")
    torch.save({"x": values}, "legacy.pt", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    main()
