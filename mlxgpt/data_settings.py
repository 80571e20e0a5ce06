"""Options that say how data files are read. Shared by `data`, `train`, `finetune` and `eval`."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class DataSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    encoding: str | None = Field(
        default=None, description="Encoding of text files, such as cp1252. Detected by default."
    )
    text_column: str | None = Field(
        default=None,
        description="Column of plain text: a name, or a number from 1 if there is no header.",
    )
    prompt_column: str | None = Field(
        default=None, description="Column of user messages: a name, or a number from 1."
    )
    completion_column: str | None = Field(
        default=None, description="Column of answers to learn: a name, or a number from 1."
    )
    system_column: str | None = Field(
        default=None, description="Column of system messages: a name, or a number from 1."
    )
    messages_column: str | None = Field(default=None, description="Column of whole conversations.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is not None:
            try:
                "".encode(name)
            except (LookupError, ValueError):
                raise ValueError(f"{name!r} is not a text encoding; try utf-8 or cp1252") from None
        return name

    @field_validator(
        "text_column", "prompt_column", "completion_column", "system_column", mode="before"
    )
    @classmethod
    def _number_as_name(cls, column: object) -> object:
        return str(column) if type(column) is int else column

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        pair = self.prompt_column or self.completion_column
        if sum(map(bool, (self.text_column, self.messages_column, pair))) > 1:
            raise ValueError(
                "give only one of --text-column, --messages-column, "
                "or --prompt-column with --completion-column"
            )
        return self
