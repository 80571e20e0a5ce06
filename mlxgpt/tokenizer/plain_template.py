"""The chat template for models that came without one."""

import json
from pathlib import Path

from mlxgpt.tokenizer.base import Tokenizer
from mlxgpt.tokenizer.byte_level import ROLE_TOKENS


def plain_template(tokenizer: Tokenizer) -> str:
    """Turns open with role tokens if they were reserved, else with words. Answers close with the
    end-of-document token, which a base model already knows how to produce."""
    reserved = all(token in tokenizer.special_ids for token in ROLE_TOKENS.values())
    headers = ROLE_TOKENS if reserved else {role: f"{role.title()}:\n" for role in ROLE_TOKENS}
    layout = {
        "start": tokenizer.decode(tokenizer.start_ids),
        "headers": headers,
        "gap": "" if reserved else "\n\n",
        "end": tokenizer.decode([tokenizer.end_id]),
    }
    settings = "".join(
        f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in layout.items()
    )
    return settings + Path(__file__).with_name("plain.jinja").read_text(encoding="utf-8")
