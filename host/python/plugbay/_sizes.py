"""The size of a dimension that a trace does not know, or in which a tensor's parts differ."""

from typing import NoReturn


class _Varying(int):
    """Equal to -1, which `reshape` takes. As a number it would silently give a wrong result."""

    def refuse(self, *_: object) -> NoReturn:
        """Raises the error for any use as a number."""
        raise TypeError(
            "this size may vary, and -1 only stands for it; compute with `x.sizes()`, "
            "or declare the size"
        )

    __float__ = __neg__ = __abs__ = __pow__ = __rpow__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = refuse
    __mod__ = __rmod__ = __divmod__ = __rdivmod__ = refuse


VARYING = _Varying(-1)


def check_known(*values: object) -> None:
    """Refuses a size that may vary."""
    if any(value is VARYING for value in values):
        VARYING.refuse()
