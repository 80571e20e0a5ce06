"""One module for each fused operation: its reference, its kernels, its gradient and its timing."""

# The modules that have a kernel. Each defines `timing_cases(batch)`, through which `doctor`, the
# benchmark and the tests find its operations.
KERNEL_MODULES = [
    "rms_norm",
    "rope",
    "split_qkv",
    "gate",
    "dropout",
    "global_norm",
    "softmax",
    "tiled_attention",
    "cached_attention",
    "quantize_kv",
    "quantized_product",
    "short_conv",
    "delta_inputs",
    "delta_rule",
    "gated_norm",
    "gated_delta",
]
