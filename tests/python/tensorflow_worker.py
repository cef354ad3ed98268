"""Calls the functions that `tensorflow_tools.Session` sends, in TensorFlow's environment."""

import faulthandler
import os
import pickle
import sys
import traceback
from typing import Any


def serve(hang: float) -> None:
    # Nothing that is printed can be taken for an answer.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import tensorflow

    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(hang, exit=True)
        answer: tuple[str | None, Any]
        try:
            answer = None, function(tensorflow, *args)
        except Exception:
            answer = traceback.format_exc(), None
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(float(sys.argv[1]))
