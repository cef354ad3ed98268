"""The tape, and gradients that users state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast, overload

from plugbay import _native
from plugbay._native import Tensor

Key = TypeVar("Key")
Forward = TypeVar("Forward", bound=Callable[..., Any])


def listed(value: object, subject: str) -> list[Tensor]:
    """A tensor, or those of a sequence or a mapping."""
    if isinstance(value, Mapping):
        value = list(value.values())
    items = list(value) if isinstance(value, Iterable) and not hasattr(value, "shape") else [value]
    for item in items:
        if not isinstance(item, Tensor):
            kind = type(item).__name__
            raise TypeError(f"{subject} must be tensors, not {kind}; use `plugbay.tensor`")
    return cast("list[Tensor]", items)


class Tape:
    """Records the ops in its `with` block that depend on watched tensors, and gives gradients.

    A block records its own thread. For a higher order, take gradients in another tape's block.

    Args:
        watched: Tensors to watch, or sequences or mappings of them.
        persistent: Gives gradients any number of times. Otherwise it gives them once, and frees
            each activation as soon as it is done with it.
    """

    __module__ = "plugbay"

    def __init__(
        self, *watched: Tensor | Iterable[Tensor] | Mapping[Any, Tensor], persistent: bool = False
    ) -> None:
        self._recorder = _native.Recorder(persistent)
        self.watch(*watched)

    def watch(self, *tensors: Tensor | Iterable[Tensor] | Mapping[Any, Tensor]) -> None:
        """Follows these floating-point tensors from now on."""
        for group in tensors:
            for tensor in listed(group, "what a tape watches"):
                self._recorder.watch(tensor)

    def __enter__(self) -> Self:
        self._recorder.start()
        return self

    @_native.retried_if_interrupted
    def __exit__(self, *details: object) -> None:
        self._recorder.stop()

    @overload
    def gradient(
        self,
        target: Tensor | Sequence[Tensor],
        sources: Tensor,
        *,
        upstream: Tensor | Sequence[Tensor] | None = None,
    ) -> Tensor: ...

    @overload
    def gradient(
        self,
        target: Tensor | Sequence[Tensor],
        sources: Mapping[Key, Tensor],
        *,
        upstream: Tensor | Sequence[Tensor] | None = None,
    ) -> dict[Key, Tensor]: ...

    @overload
    def gradient(
        self,
        target: Tensor | Sequence[Tensor],
        sources: Sequence[Tensor],
        *,
        upstream: Tensor | Sequence[Tensor] | None = None,
    ) -> list[Tensor]: ...

    def gradient(self, target: Any, sources: Any, *, upstream: Any = None) -> Any:
        """The gradient of the sum of the target, or of several, with respect to each source.

        The result is a tensor, a list or a dict, as `sources` is. A source that the target does
        not depend on gets zeros. `upstream` has the gradient that reaches each target, for ones.
        """
        targets = listed(target, "the targets")
        seeds = [None] * len(targets) if upstream is None else listed(upstream, "`upstream`")
        if len(seeds) != len(targets):
            raise ValueError(f"`upstream` has {len(seeds)} tensors, for {len(targets)} targets")
        pairs = list(zip(targets, seeds, strict=True))
        gradients = self._recorder.gradient(pairs, listed(sources, "the sources"))
        if isinstance(sources, Mapping):
            return dict(zip(sources, gradients, strict=True))
        return gradients[0] if isinstance(sources, Tensor) else gradients


def custom_gradient(
    backward: Callable[
        [list[Tensor], list[Tensor], list[Tensor]], Tensor | Sequence[Tensor | None] | None
    ],
) -> Callable[[Forward], Forward]:
    """Decorates a function of tensors, so that every tape uses `backward` as its gradient.

    `backward(inputs, outputs, gradients)` gets three lists, the last with a gradient for each
    output. It gives one for each input, or `None` for zero. The inputs are the function's
    positional arguments: no gradient flows to a keyword, or to a tensor that it only captures.
    """

    def go_back(*lists: list[Tensor]) -> Sequence[Tensor | None]:
        found = backward(*lists)
        gradients = list(found) if isinstance(found, list | tuple) else [found]
        listed([each for each in gradients if each is not None], "a custom gradient's results")
        return cast("list[Tensor | None]", gradients)

    def decorate(forward: Forward) -> Forward:
        @functools.wraps(forward)
        def call(*inputs: Tensor, **options: Any) -> Any:
            is_single = False

            def go_forward(detached: list[Tensor]) -> list[Tensor]:
                nonlocal is_single
                results = forward(*detached, **options)
                is_single = isinstance(results, Tensor)
                return listed(results, "the results of a function with a custom gradient")

            given = listed(inputs, "the positional arguments of a function with a custom gradient")
            outputs = _native.with_gradient(given, go_forward, go_back)
            return outputs[0] if is_single else tuple(outputs)

        return cast(Forward, call)

    return decorate
