"""Train, fine-tune, inspect and talk to language models on a Mac."""
