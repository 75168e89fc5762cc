"""transformers' Llama and ResNet at sizes for an H100. Each gives `(model, batch)` on the default device."""

import torch


def llama(layers=16, rows=4, length=2048, **sizes):
    """As Llama 3.2 1B is, with 1.24 billion parameters."""
    import transformers

    sizes = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192} | sizes
    heads = sizes["hidden_size"] // 64
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 4, 1),
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    tokens = torch.randint(config.vocab_size, (rows, length))
    return transformers.LlamaForCausalLM(config).train(), {"input_ids": tokens, "labels": tokens}


def resnet(rows=128, side=224, **sizes):
    """ResNet-50, channels last."""
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))
    images = torch.randn(rows, 3, side, side).contiguous(memory_format=torch.channels_last)
    batch = {"pixel_values": images, "labels": torch.randint(1000, (rows,))}
    return model.to(memory_format=torch.channels_last).train(), batch


def training_step(model, batch):
    """Forward under autocast, and backward. Returns the loss."""
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    return loss.detach()
