"""The base class and the number types of a config's sections."""

from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("give the smaller number first")
    return pair


MOST_SLOTS = 100_000
Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch)]
OffIsZero = BeforeValidator(lambda value: 0 if value is False else value)
"""Accepts `off`, which YAML reads as False, for a number whose 0 turns something off."""
Count = Annotated[Integer, Field(gt=0)]
Slots = Annotated[Count, Field(le=MOST_SLOTS)]
"""How many proposals, samples or detections an image has room for."""
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
NotNegative = Annotated[Number, Field(ge=0)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Fill in the defaults of the keys that a pickle of an earlier release lacks."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})
