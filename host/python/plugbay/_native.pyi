from collections.abc import Sequence
from typing import Any, Self

from typing_extensions import disjoint_base

from plugbay._runtime import Settings

__version__: str

@disjoint_base
class Runtime:
    def __new__(cls, settings: Settings, /) -> Self: ...
    def _load_plugin(self, path: str, options: Sequence[tuple[str, str]]) -> str: ...
    def _plugins(self) -> list[dict[str, Any]]: ...
    def _devices(self) -> list[tuple[str, str, str, int]]: ...
