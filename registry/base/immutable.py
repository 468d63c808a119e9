"""Dataclasses that are quick to define.

Before Python 3.13, `dataclass(frozen=True)` compiles six functions for each class, which took a quarter of the time
that a driver or a worker needs to start. This compiles one, and leaves it to mypy to refuse assignments.
"""

import dataclasses
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def immutable(cls: type[T]) -> type[T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` works one out from the signature
    made: Any = dataclasses.dataclass(cls, eq=False, repr=False)
    names = [field.name for field in dataclasses.fields(made) if field.compare]
    values = attrgetter("__class__", *names)
    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is type(self) else NotImplemented
    made.__hash__ = lambda self: hash(values(self))
    made.__repr__ = lambda self: f"{cls.__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
    return cls
