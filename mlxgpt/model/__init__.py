"""The one model definition, with its cache, adapters and loss."""
