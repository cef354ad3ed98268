"""Trains the digit classifier, and writes `model.onnx` and `images.npy` beside this script.

The data is the UCI "Optical Recognition of Handwritten Digits" set (E. Alpaydin and C. Kaynak,
1998; CC BY 4.0), as scikit-learn ships it.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

SEED = 0
HIDDEN = 64
# A pixel counts the inked cells of a 4 by 4 block.
FULL_INK = 16.0


def export(classifier: MLPClassifier) -> onnx.ModelProto:
    weights = {
        "full_ink": FULL_INK,
        "hidden_weight": classifier.coefs_[0],
        "hidden_bias": classifier.intercepts_[0],
        "output_weight": classifier.coefs_[1],
        "output_bias": classifier.intercepts_[1],
    }
    nodes = [
        helper.make_node("Div", ["images", "full_ink"], ["scaled"]),
        helper.make_node("Flatten", ["scaled"], ["pixels"]),
        helper.make_node("Gemm", ["pixels", "hidden_weight", "hidden_bias"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("Gemm", ["active", "output_weight", "output_bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"], axis=1),
        helper.make_node("ArgMax", ["logits"], ["digit"], axis=1, keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 8, 8])],
        [
            helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
        ],
        [numpy_helper.from_array(np.asarray(w, np.float32), name) for name, w in weights.items()],
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
        producer_name="examples/digits/train.py",
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train, held_out, train_labels, held_out_labels = train_test_split(
        pixels, labels, test_size=0.25, stratify=labels, random_state=SEED
    )
    classifier = MLPClassifier((HIDDEN,), max_iter=1000, random_state=SEED)
    classifier.fit(train / FULL_INK, train_labels)
    right = int((classifier.predict(held_out / FULL_INK) == held_out_labels).sum())
    print(f"held-out accuracy: {right} of {len(held_out)} ({right / len(held_out):.1%})")

    # The first held-out image of each digit, whether or not the model gets it right.
    firsts = [np.flatnonzero(held_out_labels == digit)[0] for digit in range(10)]
    folder = Path(__file__).parent
    np.save(folder / "images.npy", held_out[firsts].reshape(-1, 8, 8).astype(np.float32))
    onnx.save(export(classifier), folder / "model.onnx")


if __name__ == "__main__":
    main()
