"""Tiny configurations of transformers' models, each with a padded batch."""

import torch
import transformers as hf

VOCABULARY, PAD = 37, 0
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 1, "attention_dropout": 0.1}
TOKENS = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}


def text(lengths=(6, 4, 3)):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(3, VOCABULARY, mask.shape).masked_fill(~mask, PAD)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def images(rows=3, side=16):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": 1 - torch.arange(rows) % 2}


def speech():
    return {"input_features": torch.randn(3, 4, 12), "labels": text()["labels"]}


def _gpt2():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_positions=8, n_embd=16, n_layer=2, n_head=2, **TOKENS)
    return hf.GPT2LMHeadModel(config)


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=PAD, **sizes)
    )


def _vit():
    config = hf.ViTConfig(image_size=16, patch_size=8, hidden_dropout_prob=0.1, **SIZES)
    return hf.ViTForImageClassification(config)


def _resnet():
    return hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    )


def _distilbert():
    config = hf.DistilBertConfig(vocab_size=VOCABULARY, dim=16, hidden_dim=24, n_layers=1, n_heads=2)
    return hf.DistilBertForMaskedLM(config)


def _convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], drop_path_rate=0.3)
    return hf.ConvNextForImageClassification(config)


def _whisper():
    stacks = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=4,
        d_model=16,
        max_source_positions=6,
        decoder_start_token_id=1,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in stacks.items()},
        **TOKENS,
    )
    return hf.WhisperForConditionalGeneration(config)


# name: (a new model in training mode, a new batch)
ARCHITECTURES = {
    "gpt2": (_gpt2, text),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **SIZES)), text),
    "t5": (_t5, text),
    "vit": (_vit, images),
    "resnet": (_resnet, images),
    "mistral": (lambda: hf.MistralForCausalLM(hf.MistralConfig(sliding_window=3, **DECODER)), text),
    "qwen2": (lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)), text),
    "distilbert": (_distilbert, text),
    "convnext": (_convnext, images),
    "whisper": (_whisper, speech),
}
