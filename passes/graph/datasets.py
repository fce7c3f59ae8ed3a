"""Read the inputs of single calls out of data as people hold it: batched, stacked or labelled."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fxmend.diagnostics.errors import InputError
from fxmend.diagnostics.wording import counted
from fxmend.passes.graph.tensors import describe, example_size, largest_size

_LABELS = ("label", "labels", "target", "targets")


@dataclass(frozen=True)
class Slot:
    """A tensor that a call takes."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    """None stands for a dynamic size."""
    batch: int = 1
    """How many rows along its first axis make a call."""
    most_rows: float = math.inf

    @classmethod
    def of(cls, fake: Any) -> Slot | None:
        if not isinstance(fake, Tensor):
            return None
        shape = tuple(size if isinstance(size, int) else None for size in fake.shape)
        first = next(iter(fake.shape), 1)
        return cls(fake.dtype, shape, max(1, example_size(first)), largest_size(first))

    def converted(self, value: Any) -> Any:
        """Make a tensor of an array or a list, in the slot's type if that is of the same kind."""
        if isinstance(value, list | tuple | int | float):
            with contextlib.suppress(ValueError):
                value = np.asarray(value)
        if not isinstance(value := tensor_of(value), Tensor):
            return value
        if value.is_floating_point() and self.dtype.is_floating_point:
            return value.to(self.dtype)
        are_whole = _kind(value.dtype) == _kind(self.dtype) == "integer"
        is_kept = are_whole and torch.equal(value.to(self.dtype).long(), value.long())
        return value.to(self.dtype) if is_kept else value

    def form_of(self, value: Any) -> str | None:
        """Say whether a tensor is one call's, a stack of those, a batch, or one row of a batch."""
        if not isinstance(value, Tensor) or value.dtype != self.dtype:
            return None
        shape, has_rows = tuple(value.shape), bool(self.shape)
        if _fits(shape, self.shape) and (not has_rows or shape[0] <= self.most_rows):
            return "call"
        if shape and _fits(shape[1:], self.shape):
            return "stack"
        if has_rows and shape and _fits(shape[1:], self.shape[1:]):
            return "batch"
        return "row" if has_rows and _fits(shape, self.shape[1:]) else None


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size in (given, None) for given, size in pairs)


def _kind(dtype: torch.dtype) -> str:
    if dtype is torch.bool or dtype.is_complex:
        return str(dtype)
    return "float" if dtype.is_floating_point else "integer"


def tensor_of(value: Any) -> Any:
    """Turn a NumPy array of numbers into a tensor, and leave anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufc":
        return value
    # torch takes neither negative strides nor another byte order.
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))


def with_tensors(values: Any, floats: torch.dtype = torch.float32) -> Any:
    """Turn the NumPy arrays in some nested containers into tensors, with floats of one type."""

    def converted(array: np.ndarray) -> Any:
        return tensor_of(array).to(floats) if array.dtype.kind == "f" else tensor_of(array)

    has_arrays = any(isinstance(leaf, np.ndarray) for leaf in tree_leaves(values))
    return tree_map_only(np.ndarray, converted, values) if has_arrays else values


def items_of(data: Any, what: str) -> Iterable[Any]:
    """Give the items of a list, a `Dataset` or a `DataLoader`. An array or a mapping is one."""
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return [data]
    if isinstance(data, Iterable) and not isinstance(data, str):
        return data
    if isinstance(data, torch.utils.data.Dataset) and hasattr(data, "__len__"):
        return (data[place] for place in range(len(data)))
    raise InputError(f"The {what} is a {type(data).__name__}. Give a list of tuples of inputs.")


@dataclass
class CallReader:
    """Cuts and joins the items of some data into calls, and leaves their labels out."""

    slots: Sequence[Slot | None]
    flatten: Callable[[Any], list[Any]]
    """Gives an item's values in the order of the slots, or raises an `InputError`."""
    names: Collection[str] = ()
    """Those of the inputs, as paths with dots."""
    defaults: Collection[Any] = ()
    """The values that `flatten` puts in where an item has none."""
    other_parameters: Collection[str] = ()
    """The model could take these too, so a value of such a name is no label."""
    notes: list[str] = field(default_factory=list)

    def calls(self, items: Iterable[Any], what: str) -> Iterator[tuple[str, list[Any]]]:
        """Yield each call's flat values, after the words that name its item in an error.

        An item that has none of the known forms passes as it is, for the caller to refuse.
        """
        rows: list[list[Any]] = []
        has_calls, batch = False, 1
        for number, item in enumerate(items, 1):
            name = f"{what} {number}"
            try:
                self._check_types(values := self._inputs_of(item))
            except InputError as error:
                raise InputError(f"{name} does not fit the model: {error}") from None
            own = self._own(values)
            form, batch = self._form_of(values), next((s.batch for s in own.values()), 1)
            if form is None or (form == "call" and not rows):
                calls = [values]
            elif form == "stack":
                calls = _unbound(values, own, name)
            else:
                rows += [values] if form == "row" else _unbound(values, own, name)
                whole = len(rows) - len(rows) % batch
                calls = [_joined(rows[at : at + batch], own) for at in range(0, whole, batch)]
                del rows[:whole]
            has_calls |= bool(calls)
            yield from ((name, call) for call in calls)
        if rows and not has_calls:
            raise InputError(
                f"{name} does not fit the model: the data has {counted(len(rows), 'row')} along"
                f" its first axis, and one call takes {batch}."
            )
        if rows:
            self.notes.append(
                f"{name} ends in a batch of {len(rows)}, which is left out: a call takes {batch}."
            )

    def _own(self, values: Sequence[Any]) -> dict[int, Slot]:
        """The slots of the tensors that the item itself gives, by their places."""
        given = zip(values, self.slots, strict=False)
        return {
            place: slot
            for place, (value, slot) in enumerate(given)
            if slot and not any(value is default for default in self.defaults)
        }

    def _check_types(self, values: Sequence[Any]) -> None:
        for place, slot in self._own(values).items() if len(values) == len(self.slots) else ():
            if isinstance(value := values[place], Tensor) and value.dtype != slot.dtype:
                raise InputError(f"input {place} is {value.dtype}, not {slot.dtype}.")

    def _form_of(self, values: Sequence[Any]) -> str | None:
        own = self._own(values)
        forms = {slot.form_of(values[place]) for place, slot in own.items()} or {"call"}
        if len(values) != len(self.slots) or len(forms) != 1:
            return None
        (form,) = forms
        if form == "batch" and all(len(slot.shape) == 1 for slot in own.values()):
            # A vector of another length is more likely a mistake than a batch.
            return None if any(len(values[at]) % slot.batch for at, slot in own.items()) else form
        is_one_batch = len({slot.batch for slot in own.values()}) == 1
        return form if is_one_batch or form in ("call", "stack") else None

    def _flat(self, item: Any) -> list[Any]:
        values = self.flatten(item)
        own = self._own(values)
        return [own[at].converted(value) if at in own else value for at, value in enumerate(values)]

    def _inputs_of(self, item: Any) -> list[Any]:
        """The item's values as it is or, where those are too many, without its labels."""
        problem = None
        try:
            if len(values := self._flat(item)) == len(self.slots):
                return values
        except InputError as error:
            problem = error
        if fitting := list(self._without_labels(item)):
            (values, labels), *others = fitting
            alike = [label for label in labels if any(_are_alike(label, v) for v in values)]
            if alike or (others and isinstance(item, Mapping)):
                value = describe(tensor_of(alike[0]) if alike else others[0][0])
                raise InputError(
                    f"it holds more values than the model takes, and one of {value} could be an"
                    " input or a label. Give only the inputs."
                )
            return values
        if problem:
            raise problem
        return values

    def _without_labels(self, item: Any) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each way to read the item as inputs that fit, with the labels that have no name."""
        for inputs, labels in self._splits(item):
            with contextlib.suppress(InputError):
                values = self._flat(inputs)
                # A name that is not known may be a misspelt one of those that have a default.
                is_whole = len(tree_leaves(inputs)) >= len(list(filter(None, self.slots)))
                if self._form_of(values) and (is_whole or not isinstance(item, Mapping)):
                    yield values, labels

    def _splits(self, item: Any) -> Iterator[tuple[Any, list[Any]]]:
        is_alone = len(self.slots) == 1
        if isinstance(item, Mapping):
            steps = {step for name in self.names for step in name.split(".")} | {*self.names}
            unknown = [key for key in item if key not in steps and key not in _LABELS]
            if any(key in self.other_parameters for key in unknown):
                return
            if known := {key: value for key, value in item.items() if key in steps}:
                yield known, []
            elif is_alone and len(item) > 1:
                yield from (((item[key],), []) for key in unknown)
        elif isinstance(item, tuple | list) and len(item) > 1:
            for count in range(len(item) - 1, 0, -1):
                yield tuple(item[:count]), list(item[count:])
            yield item[0], list(item[1:])
            for place in range(1, len(item)) if is_alone else ():
                yield (item[place],), [*item[:place], *item[place + 1 :]]


def _are_alike(label: Any, value: Any) -> bool:
    if not isinstance(label := tensor_of(label), Tensor) or not isinstance(value, Tensor):
        return False
    return label.shape == value.shape and _kind(label.dtype) == _kind(value.dtype)


def _unbound(values: Sequence[Any], own: Collection[int], name: str) -> list[list[Any]]:
    if len(lengths := {len(values[place]) for place in own}) > 1:
        raise InputError(f"{name} holds tensors with different numbers of samples.")
    return [
        [value[row] if place in own else value for place, value in enumerate(values)]
        for row in range(lengths.pop())
    ]


def _joined(rows: Sequence[Sequence[Any]], own: Collection[int]) -> list[Any]:
    columns = enumerate(zip(*rows, strict=True))
    return [torch.stack(column) if place in own else column[0] for place, column in columns]
