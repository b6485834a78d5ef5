"""A *profile* says what a rank runs, and on what. Ranks exchange profiles only after something has gone wrong."""

from __future__ import annotations

from dataclasses import dataclass, field

from .encoding import record

PROFILE = "profile"  # the topic of a question. Its subject is None, or the keys of the `sources` that are wanted.


@record
@dataclass
class Profile:
    """A digest has 8 bits and is salted for the run, so it gives nothing away."""

    versions: dict[str, str] = field(default_factory=dict)  # of packages, and of the GPU and its driver
    sources: dict[str, int] = field(default_factory=dict)  # digests, by a module's name, a space and its file's name
    harmless_variables: dict[str, str] = field(default_factory=dict)
    other_variables: dict[str, int] = field(default_factory=dict)  # digests
