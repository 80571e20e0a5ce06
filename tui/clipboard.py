"""Copying on a Mac, where Terminal ignores the escape code that Textual copies with."""

import os
import subprocess
import sys


def copy_on_mac(text: str) -> None:
    if sys.platform == "darwin":
        # pbcopy reads its input in the locale's encoding, and in Mac Roman without one.
        locale = os.environ | {"LC_ALL": "en_US.UTF-8"}
        subprocess.run(["pbcopy"], input=text.encode(), env=locale, check=False)
