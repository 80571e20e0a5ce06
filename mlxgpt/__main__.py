"""The process's entry point."""

import sys


def start() -> None:
    try:  # Around the imports too, which take long enough to be interrupted.
        from mlxgpt.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    start()
