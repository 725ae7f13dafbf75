"""Annotated types that give a setting its limits, in an estimator's or a section's signature."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
_FROM_PATH = BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
# Left to right, so that the text "false" of a job file is not taken for a file's name.
BoolOrPath = Annotated[bool | str, Field(union_mode="left_to_right"), _FROM_PATH]
NameOrPath = Annotated[str, _FROM_PATH]
# A list, since a job file and a model's header have no tuples.
Band = Annotated[list[NonNegative], Field(min_length=2, max_length=2)]
