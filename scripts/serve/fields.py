"""How a request's JSON is read. An unknown field is ignored; one that we cannot honour is refused."""

from typing import Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from .errors import ApiError
from .json_size import JsonAllowance

Json = dict[str, Any]


def unsupported(reason: str, *harmless: object) -> AfterValidator:
    """Refuses every value but an empty one and those that change nothing."""

    def check(value: Any) -> Any:
        if value and value not in harmless:
            raise ValueError(reason)
        return value

    return AfterValidator(check)


def string_means(key: str) -> BeforeValidator:
    """Takes a string as short for an object that has it under `key`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def at_most(length: int) -> Any:
    """A list's limit. Only its first wrong item is reported, so the rest are not examined."""
    return Field(max_length=length, fail_fast=True)


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    takes_token_ids: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _as_clients_mean_it(cls, data: Any) -> Any:
        """Null is absent, and 40.0 is 40."""
        if not isinstance(data, dict):
            return data
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in data.items()
            if value is not None
        }


def parse_body[Body: Schema](schema: type[Body], text: bytes | bytearray, max_prompt_tokens: int) -> Body:
    allowance = JsonAllowance(max_prompt_tokens * schema.takes_token_ids)
    allowance.spend(text)
    try:
        return schema.model_validate_json(text, context=allowance)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
    raise ApiError(400, first["msg"].removeprefix("Value error, "), field or "body")
