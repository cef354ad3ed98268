"""Small configurations of well-known architectures, with random weights. Needs torch."""

from typing import Any

import timm
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from pytorch_models import Call, Example, Sample, images, tokens

SQUARES = (2, 3, 64, 64), (1, 3, 64, 64)
ANY_SIZE = (2, 3, 64, 96), (1, 3, 96, 64)
LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
HEADS = {"d_model": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
# Attention in plain arithmetic. The wider weights keep it far from uniform.
EAGER = {"attn_implementation": "eager", "initializer_range": 0.2}


def stirred(model: nn.Module) -> nn.Module:
    """Moves the biases, gains and statistics that start as 0 or 1, which would hide mistakes."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            tensor += torch.rand_like(tensor) / 2
    return model


def classifier(name: str, shapes: Any, **options: Any) -> Example:
    return images(stirred(timm.create_model(name, num_classes=10, **options)), *shapes)


def vit() -> Example:
    return classifier("vit_tiny_patch16_224", SQUARES, img_size=64, depth=2)


def mobilenetv3() -> Example:
    return classifier("mobilenetv3_small_050", ANY_SIZE)


def efficientnet() -> Example:
    return classifier("test_efficientnet", SQUARES, pad_type="same")


def convnext() -> Example:
    return classifier("convnextv2_atto", SQUARES, depths=(1, 1, 1, 1), dims=(8, 16, 24, 32))


def swin() -> Example:
    sizes = {"embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4}
    return classifier("swin_tiny_patch4_window7_224", SQUARES, img_size=64, **sizes)


def detr() -> Example:
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    backbone = hf.ResNetConfig(out_features=["stage2"], **sizes)
    config = hf.DetrConfig(backbone_config=backbone, num_queries=5, **LAYERS, **HEADS)
    model = stirred(hf.DetrForObjectDetection(config))
    module = Call(model, lambda model, x: model(x, return_dict=False)[:2])
    return Example(module, images(model, *ANY_SIZE).samples, ["logits", "boxes"])


def unet() -> Example:
    def forward(layers: nn.ModuleList, x: torch.Tensor) -> torch.Tensor:
        top = layers[0](x)
        middle = layers[1](functional.max_pool2d(top, 2))
        bottom = layers[2](functional.avg_pool2d(middle, 2))
        up = functional.interpolate(
            torch.cat([bottom, layers[3](middle)[..., ::4, ::4]], 1), scale_factor=2.0
        )
        up = functional.interpolate(up + middle, top.shape[2:], mode="bilinear")
        return layers[4](torch.cat([up, top], 1)).sigmoid()

    layers = [
        nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()),
        nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.LeakyReLU()),
        nn.Sequential(nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect"), nn.PReLU()),
        nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2), nn.BatchNorm2d(8), nn.ELU()),
        nn.Sequential(nn.Conv2d(24, 4, 1), nn.PixelShuffle(2)),
    ]
    model = stirred(nn.ModuleList(layers))
    return Example(Call(model, forward), images(model, *ANY_SIZE).samples, ["mask"])


def translator(model: nn.Module, sources: list[Sample]) -> Example:
    """An encoder and a decoder, whose tokens follow the encoder's inputs."""
    targets = [tokens(*size, 99) for size in [(2, 5), (1, 7)]]
    targets = [{f"decoder_{name}": x for name, x in target.items()} for target in targets]
    samples = [source | target for source, target in zip(sources, targets, strict=True)]

    def forward(model: nn.Module, *inputs: torch.Tensor) -> Any:
        return model(**dict(zip(samples[0], inputs, strict=True)), use_cache=False).logits

    return Example(Call(stirred(model), forward), samples, ["logits"])


def whisper() -> Example:
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
    sizes = {"vocab_size": 99, "num_mel_bins": 8, "max_source_positions": 20}
    config = hf.WhisperConfig(**special, **sizes, **LAYERS, **HEADS)
    sources = [{"input_features": torch.randn(batch, 8, 40)} for batch in (2, 1)]
    return translator(hf.WhisperForConditionalGeneration(config), sources)


def t5() -> Example:
    config = hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    return translator(hf.T5ForConditionalGeneration(config), [tokens(2, 9, 99), tokens(1, 40, 99)])


def bart() -> Example:
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=99, **LAYERS, **HEADS))
    return translator(model, [tokens(2, 9, 99), tokens(1, 40, 99)])


def wav2vec2() -> Example:
    front = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    config = hf.Wav2Vec2Config(intermediate_size=64, num_conv_pos_embeddings=16, **front, **ENCODER)
    module = Call(stirred(hf.Wav2Vec2ForCTC(config)), lambda model, x: model(x).logits)
    samples = [{"audio": torch.randn(*shape)} for shape in [(2, 800), (1, 1234)]]
    return Example(module, samples, ["logits"])


def llama(**options: Any) -> Example:
    """With grouped heads, and a cache that goes in and comes out."""
    sizes = {"vocab_size": 99, "intermediate_size": 64, "num_key_value_heads": 2}
    config = hf.LlamaConfig(**sizes, **ENCODER, **options)
    names = [f"{part}{layer}" for layer in range(2) for part in ("key", "value")]

    def forward(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor, *rest: Any) -> Any:
        positions, *past = rest
        cache = hf.DynamicCache(config=config)
        for layer in range(2):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        logits = model(ids, mask, positions, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    def sample(batch: int, new: int, old: int) -> Sample:
        mask = torch.ones(batch, old + new, dtype=torch.int64)
        positions = torch.arange(old, old + new).repeat(batch, 1)
        cache = {f"past_{name}": torch.randn(batch, 2, old, 8) for name in names}
        return tokens(batch, new, 99) | {"attention_mask": mask, "position_ids": positions} | cache

    module = Call(stirred(hf.LlamaForCausalLM(config)), forward)
    return Example(module, [sample(2, 4, 3), sample(1, 1, 9)], ["logits", *names])


def llama_eager() -> Example:
    return llama(**EAGER)


def on_tokens(model: nn.Module) -> Example:
    module = Call(stirred(model), lambda model, ids, mask: model(ids, attention_mask=mask)[0])
    return Example(module, [tokens(2, 9, 99), tokens(1, 40, 99)], ["hidden"])


def bert(**options: Any) -> Example:
    config = hf.BertConfig(vocab_size=99, intermediate_size=64, **ENCODER, **options)
    return on_tokens(hf.BertModel(config))


def bert_eager() -> Example:
    return bert(**EAGER)


def gpt2_eager() -> Example:
    return on_tokens(
        hf.GPT2Model(hf.GPT2Config(vocab_size=99, use_cache=False, **ENCODER, **EAGER))
    )


def lstm() -> Example:
    def forward(layers: nn.ModuleList, ids: torch.Tensor) -> Any:
        steps, (_, memory) = layers[1](layers[0](ids))
        return layers[2](steps)[0].log_softmax(-1), memory

    both_ways = nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True)
    layers = nn.ModuleList([nn.Embedding(99, 8), both_ways, nn.GRU(24, 6, batch_first=True)])
    samples = [{"input_ids": tokens(batch, 7, 99)["input_ids"]} for batch in (2, 3)]
    return Example(Call(layers, forward), samples, ["tags", "memory"])


def branching() -> Example:
    """Control flow, which TorchScript's tracer would lose."""

    def forward(mix: nn.Module, x: torch.Tensor) -> Any:
        y = torch.cond(x.sum() > 0, lambda x: mix(x).tanh(), lambda x: x.cos(), (x,))
        turn = lambda count, y: (count + 1, mix(y).sin())  # noqa: E731
        return torch.while_loop(lambda count, _: count < 3, turn, (torch.tensor(0), y))[1]

    samples = [{"x": torch.randn(5, 2, 4) + 0.5}, {"x": torch.randn(9, 3, 4) - 0.5}]
    return Example(Call(nn.Linear(4, 4), forward), samples, ["y"])


VISION = vit, mobilenetv3, efficientnet, convnext, swin, detr, unet
LANGUAGE = t5, bart, llama, llama_eager, bert, bert_eager, gpt2_eager
ARCHITECTURES = (*VISION, *LANGUAGE, whisper, wav2vec2, lstm, branching)
