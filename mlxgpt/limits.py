"""Bounds on untrusted input, set well above real use. docs/formats.md lists them."""

MAX_JSON_BYTES = 256 * 10**6  # A config, index or tokenizer file.
MAX_EVENT_BYTES = 16 * 10**6  # One line of a run's event file; longer ones are skipped.
