"""The one training loop, and the jobs that it runs."""
