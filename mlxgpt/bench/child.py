"""The process that measures one area. It prints a line of JSON for each row, or for a failure."""

import importlib
import json
import os
import sys
import traceback


def report_area(module: str, quick: bool) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as rows:
        # Peers print as they work, and their losses on random weights would only alarm.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            for row in importlib.import_module(module).measure(quick):
                print(json.dumps(row.report()), file=rows)
        except Exception as error:
            traceback.print_exc()
            print(json.dumps({"failure": f"{type(error).__name__}: {error}"}), file=rows)
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    report_area(sys.argv[1], json.loads(sys.argv[2]))
