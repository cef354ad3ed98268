"""Functions: graphs of ops on a device, and tracing Python code into one."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Self, get_args

from plugbay import _native
from plugbay._gradients import listed
from plugbay._native import Device, Graph, Plan, Tensor
from plugbay._reports import NodePlan, ValueInfo
from plugbay._runtime import Location, resolve
from plugbay._sizes import spelled
from plugbay._tensors import as_input, tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

Precision = Literal["float32", "float16", "bfloat16"]


def checked(precision: Precision) -> Precision:
    if not isinstance(precision, str) or precision not in get_args(Precision):
        error = ValueError if isinstance(precision, str) else TypeError
        raise error(f'precision is {precision!r}, but must be "float16", "bfloat16" or "float32"')
    return precision


class Signature(NamedTuple):
    """What a graph declares."""

    inputs: tuple[ValueInfo, ...]
    optional: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    # Of the inputs and then the optional ones, by name.
    dtypes: dict[str, str]


class Planned:
    """A function's device and its plans there, as far as this process can use them."""

    def __init__(self, device: Device, plans: dict[tuple[str, ...], Plan] | None = None) -> None:
        self.device, self.process, self.lock = device, os.getpid(), threading.RLock()
        self.is_wrapper = bool(device.members)
        # By the optional inputs that are given.
        self.plans = plans or {}
        # For the calls that a wrapper, a tape or a trace sees, with the plans that they make.
        self.graph: Graph | None = None

    def after_fork(self) -> Planned:
        """The CPU's plans still work, and share their weights with the parent's."""
        if self.is_wrapper or self.device._is_usable():
            return Planned(self.device, self.plans)
        return Planned(self.device.runtime.device(self.device.name))


class Function:
    """A graph of ops with its weights, on a device. `trace` makes one, and a `Model` is one.

    It is planned at its first run, once for inputs of every shape, and any number of threads may
    run it at once. It never changes. `print` shows its ops.
    """

    __module__ = "plugbay"
    _source: Graph
    _planned: Planned
    _strict: bool
    _precision: Precision

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("use `plugbay.trace` or `plugbay.load` to make one")

    @staticmethod
    def _of(graph: Graph, device: Device, strict: bool, precision: Precision) -> Function:
        self = Function.__new__(Function)
        self._source, self._planned, self._strict = graph, Planned(device), strict
        self._precision = precision
        return self

    def _graph(self) -> Graph:
        return self._source

    def _here(self) -> Planned:
        if self._planned.process != os.getpid():
            self._planned = self._planned.after_fork()
        return self._planned

    @cached_property
    def _signature(self) -> Signature:
        inputs, optional, outputs = (
            tuple(
                ValueInfo(name=name, dtype=dtype, shape=None if sizes is None else tuple(sizes))
                for name, dtype, sizes in values
            )
            for values in self._graph().signature()
        )
        dtypes = {info.name: str(info.dtype) for info in inputs + optional}
        return Signature(inputs, optional, outputs, dtypes)

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._here().device

    @property
    def precision(self) -> Precision:
        """The type asked for its float32 arithmetic. `explain` says which nodes have it."""
        return self._precision

    @property
    def inputs(self) -> tuple[ValueInfo, ...]:
        """The inputs that every run must give."""
        return self._signature.inputs

    @property
    def optional_inputs(self) -> tuple[ValueInfo, ...]:
        """The inputs that have a default."""
        return self._signature.optional

    @property
    def outputs(self) -> tuple[ValueInfo, ...]:
        """What it declares of its outputs."""
        return self._signature.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the `metadata_props` of the model that it came from, such as its labels."""
        return self._graph().metadata()

    def run(self, /, *inputs: Any, **named: Any) -> dict[str, NDArray[Any]]:
        """Runs it, and gives its outputs as NumPy arrays, by name.

        The inputs come in order, as keywords, or as one mapping by name. An array or a list is
        converted to the input's dtype, unless an integer would change or a float become one. A
        `Tensor` must have that dtype already.
        """
        # A plan that a fork has spoilt declines, so this need not ask which process it is in.
        planned = self.__dict__.get("_planned")
        plan: Plan | None = planned and planned.plans.get(())
        if plan and (results := plan.try_run(inputs, named)) is not None:
            return results
        given = self._tensors(inputs, named, copy=False)
        if self._is_planned():
            arrays = self._plan(self._optional(given)).run_to_arrays(list(given.items()))
        else:
            arrays = [result.numpy() for result in self._call(given)]
        return {info.name: it for info, it in zip(self.outputs, arrays, strict=True)}

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """As `run`, but gives a `Tensor` on its device, or a tuple of them for several outputs.

        Gradients flow through this call, and a trace takes in its ops.
        """
        results = self._call(self._tensors(inputs, named, copy=True))
        return results[0] if len(results) == 1 else tuple(results)

    def _tensors(
        self, positional: tuple[Any, ...], named: dict[str, Any], *, copy: bool
    ) -> dict[str, Tensor]:
        inputs, _, _, dtypes = self._signature
        if len(positional) == 1 and isinstance(positional[0], Mapping):
            given = dict(positional[0])
        elif len(positional) > len(inputs):
            self._refuse(f"{len(positional)} inputs were given")
        else:
            given = {info.name: value for info, value in zip(inputs, positional, strict=False)}
        if twice := given.keys() & named.keys():
            self._refuse(f"{_quoted(twice)} given twice")
        given |= named
        if unknown := given.keys() - dtypes.keys():
            self._refuse(f"{_quoted(unknown)} not among the inputs")
        if missing := [info.name for info in inputs if info.name not in given]:
            self._refuse(f"{_quoted(missing)} missing")
        device = self.device
        return {
            name: as_input(value, dtypes[name], device, f"the input {name!r}", copy=copy)
            for name, value in given.items()
        }

    def _refuse(self, fault: str) -> NoReturn:
        optional = f", and optionally ({_joined(self.optional_inputs)})"
        takes = f"it takes ({_joined(self.inputs)}){optional if self.optional_inputs else ''}"
        raise TypeError(f"{fault}; {takes}")

    def _optional(self, given: dict[str, Tensor]) -> tuple[str, ...]:
        return tuple(info.name for info in self.optional_inputs if info.name in given)

    def _is_planned(self) -> bool:
        """Whether a call runs a plan: it does unless a wrapper, a tape or a trace must see it."""
        return not self._here().is_wrapper and not _native.is_recording()

    def _call(self, given: dict[str, Tensor]) -> list[Tensor]:
        optional = self._optional(given)
        if self._is_planned():
            return self._plan(optional).run(list(given.items()))
        here, graph = self._here(), self._graph()
        if optional:
            graph = graph.with_weights([(name, given[name]) for name in optional])
            graph = graph.with_precision(self._precision)
        elif self._precision != "float32":
            graph = here.graph = here.graph or graph.with_precision(self._precision)
        return graph.call(here.device, [given[info.name] for info in self.inputs])

    def _plan(self, optional: tuple[str, ...]) -> Plan:
        here = self._here()
        if optional not in here.plans:
            with here.lock:
                if optional not in here.plans:
                    here.plans[optional] = self._graph().plan(
                        here.device, self._strict, self._precision, optional
                    )
        return here.plans[optional]

    def _enforce(self) -> None:
        """If it is strict, fails now for a node that would fall back."""
        if self._strict and self._here().is_wrapper:
            for leaf in _leaves(self.device):
                self._graph().nodes(leaf, True, self._precision)
        elif self._strict:
            self._plan(())

    def explain(self) -> list[NodePlan]:
        """How each node runs on its device, or on a wrapper's first member."""
        if plans := self._here().plans:
            nodes = (plans.get(()) or next(iter(plans.values()))).nodes()
        else:
            nodes = self._graph().nodes(_leaves(self.device)[0], False, self._precision)
        return [NodePlan(**node) for node in nodes]

    def to(
        self,
        device: Device | str,
        *,
        strict: bool | None = None,
        precision: Precision | None = None,
    ) -> Function:
        """The same function on another device. It keeps `strict` and `precision`, unless told."""
        target = resolve(device, self.device.runtime if isinstance(device, str) else None)
        moved = Function._of(self._graph(), target, *self._options(strict, precision))
        moved._enforce()
        return moved

    def _options(self, strict: bool | None, precision: Precision | None) -> tuple[bool, Precision]:
        return (
            self._strict if strict is None else strict,
            self._precision if precision is None else checked(precision),
        )

    def weights(self) -> dict[str, Tensor]:
        """Its floating-point weights by name, which a tape can watch."""
        return dict(self._graph().weights(self.device))

    def with_weights(self, weights: Mapping[str, Tensor | ArrayLike]) -> Function:
        """The same function with new values for some weights, each of the old dtype and shape."""
        old = {} if all(isinstance(it, Tensor) for it in weights.values()) else self.weights()
        new = [
            (name, as_input(it, str(old[name].dtype), self.device, f"weight {name!r}", copy=True))
            if name in old
            else (name, tensor(it))
            for name, it in weights.items()
        ]
        return Function._of(
            self._graph().with_weights(new), self.device, self._strict, self._precision
        )

    def values(self) -> list[str]:
        """The name of each value that it computes, in order."""
        return self._graph().values()

    def with_outputs(self, names: str | Iterable[str]) -> Function:
        """A function whose outputs are these of its `values`. It computes only what they need."""
        graph = self._graph().with_outputs(_names(names))
        return Function._of(graph, self.device, self._strict, self._precision)

    def save(self, uri: Location) -> None:
        """Saves it as an ONNX model, atomically. Over 1 GiB of weights go in a file beside it.

        ONNX cannot hold a `detach` or a custom gradient: leaving one out is a `RuntimeWarning`.
        """
        self._graph().save(self.device.runtime, uri)

    def __str__(self) -> str:
        return str(self._graph())

    def __repr__(self) -> str:
        types = f"({_joined(self.inputs)}) -> ({_joined(self.outputs)})"
        return f"<plugbay.Function {types} on {self.device}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("only a model from `plugbay.load` can be pickled; `save` this, and load it")


def _names(names: str | Iterable[str]) -> list[str]:
    if listed_names := [names] if isinstance(names, str) else list(names):
        return listed_names
    raise ValueError("a function needs at least one output")


def _quoted(names: Iterable[object]) -> str:
    quoted = sorted(map(repr, names))
    return f"{', '.join(quoted)} {'is' if len(quoted) == 1 else 'are'}"


def _joined(values: Iterable[ValueInfo]) -> str:
    return ", ".join(map(str, values))


def _leaves(device: Device) -> list[Device]:
    return [leaf for member in device.members for leaf in _leaves(member)] or [device]


def trace(
    body: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Mapping[str, tuple[DTypeLike, Sequence[int | str | None]] | Tensor | NDArray[Any]],
    outputs: str | Sequence[str] = "output",
    *,
    device: Device | str | None = None,
) -> Function:
    """Calls `body` once, on tensors that have types and no values, and records its ops.

    Floating-point tensors from outside become the function's weights. Python's own `if` and `for`
    happen only now.

    Args:
        inputs: For each of `body`'s arguments in order, a name and either an example or a dtype
            and a shape. A size that may vary is a name or `None`: `("float32", ["batch", 3])`.
        outputs: A name for each tensor that `body` returns.
        device: Where the function runs.
    """

    def declared(name: str, like: Any) -> tuple[str, DTypeLike, Sequence[int | str | None]]:
        if hasattr(like, "dtype") and hasattr(like, "shape"):
            return name, like.dtype, spelled(like.shape)
        if isinstance(like, tuple | list) and len(like) == 2 and isinstance(like[1], tuple | list):
            return name, like[0], spelled(like[1])
        raise TypeError(f'the input {name!r} needs an example, or a pair like ("float32", [2, 3])')

    def record(symbols: list[Tensor]) -> list[Tensor]:
        return listed(body(*symbols), "the results of a traced function")

    if not isinstance(inputs, Mapping):
        raise TypeError('`inputs` maps names to types, as in {"x": ("float32", [2, 3])}')
    target, names = resolve(device), _names(outputs)
    types = [declared(name, like) for name, like in inputs.items()]
    return Function._of(Graph.trace(target, types, names, record), target, False, "float32")
