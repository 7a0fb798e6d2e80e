"""Tells whether a string is a weight's name or its id. If it is both, the name wins."""

import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from quantd._errors import Error, is_unreadable
from quantd._values import Id, Weight

T = TypeVar("T")

_ID = re.compile(r"[0-9a-f]{32}")
_MAX_KNOWN = 65_536


def may_be_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


class Ids:
    """Asks the daemon once about each string that may be either. Thread-safe."""

    def __init__(self) -> None:
        self._known: dict[str, Weight | str] = {}

    async def resolve(
        self, weight: T, get: Callable[[Weight | str], Awaitable[Weight]]
    ) -> T | Weight | str:
        """Returns the weight that has this id, or else the argument as it is."""
        if not isinstance(weight, str) or not may_be_id(weight):
            return weight
        if known := self._known.get(weight):
            return known
        unknown: Weight | str = weight
        for key in (weight, Id(weight)):
            try:
                found = await get(key)
            except Error as error:
                if is_unreadable(error):
                    return key
                if error.code == grpc.StatusCode.PERMISSION_DENIED:
                    unknown = Id(weight)  # As a name, it is outside the token's prefix.
                elif error.code != grpc.StatusCode.NOT_FOUND:
                    raise
                continue
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[weight] = known = found if isinstance(key, Id) else weight
            return known
        return unknown

    def forget(self, name: str) -> None:
        """For a name that has just been given or freed."""
        self._known.pop(name, None)
