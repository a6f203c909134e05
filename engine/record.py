"""The base of everything that is stored."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A frozen value. Unknown keys are ignored, so adding a field needs no new format version."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)
