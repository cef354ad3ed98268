"""The size of a dimension that a trace does not know, or in which a tensor's parts differ."""

from typing import Any, NoReturn


class _Varying:
    """Shown as -1 and equal to it. It is no `int`, whose value NumPy and floats would just take."""

    def refuse(self, *_: object, **__: object) -> NoReturn:
        """Raises the error for any use as a number."""
        raise TypeError(
            "this size may vary, and -1 only stands for it; compute with `x.sizes()`, "
            "or declare the size"
        )

    __index__ = __int__ = __float__ = __bool__ = __array__ = __gt__ = __le__ = refuse
    __neg__ = __abs__ = __pow__ = __rpow__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = refuse
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = refuse

    def __eq__(self, other: object) -> bool:
        return other is self or other == -1

    def __lt__(self, other: object) -> bool:
        """`size < 0` asks whether it is known."""
        return other == 0 or self.refuse()

    def __ge__(self, other: object) -> bool:
        return not self < other

    def __hash__(self) -> int:
        return hash(-1)

    def __reduce__(self) -> str:
        return "VARYING"

    def __repr__(self) -> str:
        return "-1"


VARYING = _Varying()


def spelled(sizes: Any) -> Any:
    """A shape, or the arguments of `reshape`, with -1 itself for a size that may vary."""
    if isinstance(sizes, tuple | list):
        return tuple(map(spelled, sizes))
    return -1 if sizes is VARYING else sizes


def check_known(*values: object) -> None:
    """Refuses a size that may vary."""
    if any(value is VARYING for value in values):
        VARYING.refuse()
