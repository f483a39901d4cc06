"""What the config and its sections share."""

from typing import Annotated

from msgspec import Meta

Seconds = Annotated[float, Meta(gt=0, le=10**9)]
Level = Annotated[int, Meta(ge=0, le=2)]
Megabytes = Annotated[float, Meta(gt=0, le=10**12)]
Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]
