"""An attribute at the edge of its range means what it does in ONNX Runtime, or is refused."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import onnx_models as models
from op_checks import Noise, ints, use

X = Noise()(1, 2, 1, 4)


@pytest.mark.parametrize(
    "bad",
    [
        use("ReduceSum", X, keepdims=2),
        use("ReduceMax", X, noop_with_empty_axes=-1),
        use("TopK", X, ints(2), outputs=2, largest=2),
        use("Attention", X, X, X, is_causal=-1),
        use("CumSum", X, np.int64(0), reverse=2),
    ],
    ids=lambda bad: bad.op,
)
def test_a_flag_that_is_neither_0_nor_1_is_refused(check, bad):
    check.refuses(bad, "must be 0 or 1")


def test_an_empty_attribute_means_the_default(agrees_everywhere):
    squeeze = models.node("Squeeze", "x", "squeezed")
    squeeze.attribute.append(helper.make_attribute("axes", [], attr_type=AttributeProto.INTS))
    pool = models.node("MaxPool", "x", "pooled", kernel_shape=[1, 2], auto_pad="")
    graph = models.model([squeeze, pool], {"x": X}, ["squeezed", "pooled"], opset=11)
    agrees_everywhere(graph, {"x": X})
