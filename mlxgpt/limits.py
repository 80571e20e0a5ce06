"""Bounds on untrusted input, set well above real use. docs/formats.md lists them."""

MAX_JSON_BYTES = 256 * 10**6  # A config, index or tokenizer file.
MAX_EVENT_BYTES = 16 * 10**6  # One line of a run's event file; longer ones are skipped.
MAX_TENSOR_HEADER_BYTES = 32 * 10**6  # The list of tensors that starts a safetensors file.
MAX_MODEL_SHARDS = 2_000  # Weight files named by one index.
MAX_SETTINGS_FILE_BYTES = 10**6  # A TOML settings file.
MAX_SETTINGS_KEY_PARTS = 100  # In one dotted key of a settings file.
MAX_DETECTED_ENCODING_BYTES = 32 * 10**6  # A larger text file is UTF-8, unless told otherwise.
MAX_DATA_ROW_CHARACTERS = 32 * 10**6  # One row of a table, or one JSON value.
MAX_DATA_JSON_DEPTH = 100  # Nested arrays and objects in one row of data.
MAX_DATA_ZIP_MEMBERS = 10**6  # Files in one zip archive.
MAX_DATA_EXPANSION_RATIO = 200  # Of a zip, DOCX or Parquet file. Prose reaches about 4.
MAX_UNCHECKED_EXPANSION_BYTES = 64 * 10**6  # Below this, any ratio is allowed.
MAX_DOCX_DEPTH = 1_000  # Nested XML elements.
MAX_ATTENTION_WEIGHTS = 2**28  # Heads x tokens x tokens in one inspected layer.
MAX_PROMPT_BYTES = 16 * 10**6  # A prompt on standard input.
MAX_TEMPLATE_CHARACTERS = 10**6  # A chat template, and what it may add to a conversation.
MAX_TEMPLATE_SECONDS = 3.0  # Processor time for a chat template to lay out one conversation.
MAX_REQUEST_BYTES = 8 * 10**6  # The body of a request to the server.
MAX_REQUEST_UPLOAD_SECONDS = 60  # For that body to arrive.
MAX_SERVER_REQUESTS = 256  # Requests, and answers, that are waiting or under way in the server.
MAX_REQUEST_ANSWERS = 128  # Prompts times `n` in one request.
MAX_REQUEST_EMBEDDINGS = 2_048  # Texts in one request.
MAX_ANSWER_TOKENS = 2**17  # A request's `max_tokens`.
MAX_TEACHABLE_JSON_BYTES = 16 * 10**6  # A JSON file in a TeachableLLM zip.
MAX_REQUEST_ITEMS = 2**14  # Messages, tools or biases in one request.
