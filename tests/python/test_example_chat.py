"""examples/chat says what ONNX Runtime does for the model's own chat template."""

import json

import jinja2
import pytest
from tokenizers import Tokenizer

import smollm2
from command import ROOT
from decoders import OrtSession
from downloaded import downloaded

SCRIPT = ROOT / "examples/chat/chat.py"
QUESTIONS = ["What is the capital of France?", "And that of Italy?"]


def expected(model, questions, most):
    """Each answer comes from the whole conversation so far, with a new cache."""
    folder, messages = smollm2.checkpoint(), []
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    tokenizer, session = (
        Tokenizer.from_file(folder / "tokenizer.json").compile(),
        OrtSession(model, 2),
    )
    empty, end = session.state, tokenizer.token_to_id("<|im_end|>")
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = jinja2.Template(template).render(messages=messages, add_generation_prompt=True)
        session.state = empty
        tokens = [*session.generate(tokenizer.encode(prompt).ids, most), end]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(tokens[: tokens.index(end)])}
        )
    return "".join(f"{message['content']}\n" for message in messages[1::2])


@pytest.mark.slow
def test_a_conversation_in_float32(python):
    file = downloaded("smollm2-float32")
    said = python(SCRIPT, file.folder, *QUESTIONS, "--max-tokens", 40).stdout
    assert said == expected(file.model, QUESTIONS, 40)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_an_answer_in_int4_with_no_fallback(python, c_device, device):
    file = downloaded("smollm2-int4")
    args = ("--plugin", c_device, "--device", device, "--strict", "--max-tokens", 7)
    said = python(SCRIPT, file.folder, QUESTIONS[0], *args, timeout=900).stdout
    assert said == expected(file.model, QUESTIONS[:1], 7)
    assert "Paris" in said


def test_a_folder_with_no_model_is_named(python):
    assert "nowhere/model.onnx" in python.fails(SCRIPT, "nowhere", "Hello?")


@pytest.mark.slow
def test_an_answer_on_the_cuda_doubles(python, cuda_doubles):
    file, args = downloaded("smollm2-int4"), ("--device", "cuda:0", "--strict", "--max-tokens", 7)
    on_doubles = python.using(cuda_doubles.variables())
    said = on_doubles(SCRIPT, file.folder, QUESTIONS[0], *args, timeout=3600).stdout
    assert said == expected(file.model, QUESTIONS[:1], 7)
