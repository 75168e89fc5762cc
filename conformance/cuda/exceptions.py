"""Where the comparison for CUDA cannot be a plain one. Each key is a regular expression, and its value the reason."""

import re

# By the name of the entry.
LEFT_OUT = {
    "jiterator.*": "It compiles kernels of its own, past the dispatcher.",
    "linalg.ldl_.*": "Making its samples asks for cuSOLVER.",
    "torch.ops.aten._(flash|efficient)_attention_forward": "Only a GPU has its kernel, and only torch calls it.",
}

# The two oracles disagree, and torch's CUDA source sides with the fake tensor.
CUDA_DIFFERS = {
    r"nn.functional.batch_norm|module.BatchNorm.*": "Without cuDNN, the result is `empty_like` the input.",
    r"nn.functional.pixel_shuffle|module.PixelShuffle": "It ends in a contiguous clone.",
    r"nn.functional.pad.(reflect|replicate).*|module.(Reflection|Replication)Pad.*": "The result is contiguous.",
    r"nn.functional.logsigmoid|module.LogSigmoid": "The result is `empty_like` the input.",
    "roll": "The result is contiguous.",
    r"(linalg.)?svd|(svd|pca)_lowrank": "cuSOLVER gives V, and not its adjoint.",
}

# The two oracles disagree, and the result is the kernel's.
META_DIFFERS = {
    r"(_?native_batch_norm|_batch_norm_with|native_(layer|group)_norm|native_dropout_b|nonzero_static).*"
    r"|fft\..*|linalg.eig|nn.functional.(channel_shuffle|max_unpool.*|soft_margin_loss)"
    r"|module.SoftMarginLoss": (
        "It is opaque, and gets its types from a run on the device, which here has the CPU's kernel."
    ),
    r"nn.functional.(interpolate|upsample_bilinear).*": "The meta kernel drops the format for few channels.",
    r"nn.functional.conv.*|module.Conv.*": "A fake tensor knows nothing of cuDNN, which keeps channels last.",
    r"nn.functional.huber_loss|module.HuberLoss": "The result has the input's dtype, which the meta kernel promotes.",
}

# By "entry: aspect, sample". These are counted apart.
KNOWN = {
    r"(nn.functional.conv|module.Conv).*3d: types, .*channels last": "cuDNN keeps the format, and the CPU does not.",
    r"(pow|__rpow__|linalg.vector_norm): vjp, float16 .*": "A step of eager's formula overflows float16.",
    r"_?(native_\w+_norm|batch_norm_with)\w*: absent, .*": "The statistics are CUDA's there, and the CPU's here.",
    r"nn.functional.binary_cross_entropy_with_logits: values, .*first in \w+": (
        "Eager rounds a step to the input's half type, and functrace rounds once."
    ),
    r"nn.functional.multi_head_attention_forward: vjp, (float32 sample 0 rearranged|float16 sample 0)": (
        "They differ by rounding, and a run in float64 gives other values altogether, so it cannot allow for that."
    ),
    r"module.(RNN|GRU|LSTM).*: errors, .* rearranged": (
        "Eager cannot view transposed weights as cuDNN's buffer wants them, and functrace copies them."
    ),
    r"module.RNN.*: vjp, bfloat16 .*": "A sum over steps is rounded in another order, and then cancels.",
    r"nn.functional.rrelu: types, float16 .*": "It must run while tracing, and the CPU has no such kernel.",
}


def reason_in(table: dict[str, str], text: str) -> str:
    return next((reason for pattern, reason in table.items() if re.fullmatch(pattern, text)), "")
