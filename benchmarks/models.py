"""Whole models from transformers, unedited, at sizes where a training step takes 0.1 to 1 s on two cores.

Each entry gives `(model, batch)`. `model(**batch).loss` is the loss, in training mode, with dropout on.
"""

import torch
import transformers as T

T.logging.set_verbosity_error()


def text(vocabulary, rows=4, length=128):
    """Padded on the right, as a tokenizer would."""
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(3, vocabulary, (rows, length), generator=generator)
    mask = (torch.arange(length) < torch.linspace(length, length * 0.6, rows)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(rows, side):
    generator = torch.Generator().manual_seed(side)
    return {
        "pixel_values": torch.randn(rows, 3, side, side, generator=generator),
        "labels": torch.arange(rows) % 2,
    }


SMALL = {"vocab_size": 8000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


def gpt2():
    return T.GPT2LMHeadModel(
        T.GPT2Config(vocab_size=8000, n_embd=256, n_layer=4, n_head=4, use_cache=False)
    ), text(8000)


def llama():
    config = T.LlamaConfig(intermediate_size=688, num_key_value_heads=2, use_cache=False, **SMALL)
    return T.LlamaForCausalLM(config), text(8000, 1, 512)


def bert():
    return T.BertForMaskedLM(T.BertConfig(intermediate_size=1024, **SMALL)), text(8000)


def t5():
    config = T.T5Config(
        vocab_size=8000,
        d_model=128,
        d_kv=32,
        d_ff=512,
        num_layers=3,
        num_heads=4,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return T.T5ForConditionalGeneration(config), text(8000, 2, 256)


def vit():
    config = T.ViTConfig(
        hidden_size=192,
        num_hidden_layers=6,
        num_attention_heads=3,
        intermediate_size=768,
        image_size=64,
        patch_size=8,
    )
    return T.ViTForImageClassification(config), images(8, 64)


def resnet():
    config = T.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64, 128, 256], depths=[2, 2, 2, 2], layer_type="basic"
    )
    return T.ResNetForImageClassification(config), images(16, 96)


def mobilenet():
    return T.MobileNetV2ForImageClassification(T.MobileNetV2Config(image_size=96)), images(8, 96)


def mixtral():
    config = T.MixtralConfig(
        intermediate_size=256, num_key_value_heads=2, num_local_experts=8, use_cache=False, **SMALL
    )
    return T.MixtralForCausalLM(config), text(8000)


def mamba():
    """With no CUDA extension, its recurrence is a Python loop over the tokens."""
    config = T.MambaConfig(vocab_size=8000, hidden_size=128, num_hidden_layers=2, use_cache=False)
    return T.MambaForCausalLM(config), text(8000)


OTHERS = {"mamba": mamba}
MODELS = {f.__name__: f for f in (gpt2, llama, bert, t5, vit, resnet, mobilenet, mixtral)}
