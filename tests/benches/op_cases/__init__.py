"""The cases of ops.py, in sizes that vision, speech and language models use."""

from op_cases import (
    dynamic,
    elementwise,
    graphs,
    indexing,
    layers,
    layouts,
    microsoft,
    quantized_weights,
    reductions,
    signals,
    vision,
)

MODULES = [elementwise, reductions, layouts, indexing, layers, vision, signals, graphs, microsoft]
MODULES += [quantized_weights, dynamic]
CASES = [each for module in MODULES for each in module.CASES]
