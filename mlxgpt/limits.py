"""Bounds on untrusted input, set well above real use. docs/formats.md lists them."""

MAX_JSON_BYTES = 256 * 10**6  # A config, index or tokenizer file.
MAX_EVENT_BYTES = 16 * 10**6  # One line of a run's event file; longer ones are skipped.
MAX_TENSOR_HEADER_BYTES = 32 * 10**6  # The list of tensors that starts a safetensors file.
MAX_MODEL_SHARDS = 2_000  # Weight files named by one index.
