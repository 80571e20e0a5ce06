"""Things a user should know that are not errors. Each interface decides where they appear."""

import logging

logger = logging.getLogger("mlxgpt")


def notice(text: str) -> None:
    logger.warning("%s", text)
