"""Writes `nearest.onnx`, which finds the row of `items` that is nearest to each of `queries`."""

import onnx

MODEL = """
<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
nearest (float[n, d] queries, float[m, d] items) => (float[n, m] distances, int64[n] best) {
    distances = com.example.Distance <metric = "cosine"> (queries, items)
    best = ArgMin <axis = 1, keepdims = 0> (distances)
}
"""

onnx.save(onnx.parser.parse_model(MODEL), "nearest.onnx")
