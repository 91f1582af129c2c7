"""A layer's weights as plain tensors, whatever their format, so that they can lie in a `FlatBuffer`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..reader import as_bytes
from .flat_buffer import TensorSource, from_host

# A layer's tensors, by their names in the layer.
Values = Mapping[str, Tensor]


class Layer(Protocol):
    """What the host makes of one layer's weights and their patches."""

    module: nn.Module
    # On the device.
    size: int

    @property
    def version(self) -> Hashable:
        """Changes whenever `load` would give other values."""

    @property
    def kind(self) -> Hashable:
        """Equal for layers whose `load` gives the same shapes and formats."""

    def load(self) -> Values:
        """The weights on the device, with their patches."""

    def as_stored(self) -> Values | None:
        """The weights in host memory, if `load` would only copy them."""


class Form(NamedTuple):
    """A tensor without its values. One of a subclass is made of others, by torch's protocol for that."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    subclass: Any = None
    context: Any = None
    parts: tuple[tuple[str, "Form"], ...] = ()

    @classmethod
    def of(cls, tensor: Any) -> "Form":
        if not hasattr(tensor, "__tensor_flatten__"):
            return cls(tuple(tensor.shape), tensor.dtype)
        names, context = tensor.__tensor_flatten__()
        parts = tuple((name, cls.of(getattr(tensor, name))) for name in names)
        return cls(tuple(tensor.shape), tensor.dtype, tensor.__tensor_unflatten__, context, parts)

    def plain_forms(self) -> list["Form"]:
        return [each for _, part in self.parts for each in part.plain_forms()] if self.subclass else [self]

    def filled(self, tensors: Iterator[Tensor]) -> Tensor:
        if not self.subclass:
            return next(tensors)
        return self.subclass({name: part.filled(tensors) for name, part in self.parts}, self.context, self.shape, None)


def plain_tensors(tensor: Any) -> list[Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [each for name in tensor.__tensor_flatten__()[0] for each in plain_tensors(getattr(tensor, name))]


def forms_of(values: Values) -> dict[str, Form]:
    return {name: Form.of(each) for name, each in values.items()}


def sources_of(layer: Layer, forms: Mapping[str, Form], load: Callable[[Layer], Values]) -> list[TensorSource]:
    """For each of its plain tensors. Only a worker that keeps some of the layer's bytes has to `load` it."""
    if stored := layer.as_stored():
        return [from_host(each) for tensor in stored.values() for each in plain_tensors(tensor)]

    def source(at: int, form: Form) -> TensorSource:
        def write(target: Tensor, start: int) -> None:
            if forms_of(values := load(layer)) != forms:
                raise RuntimeError("a layer's patches give it another format than they give the layers like it")
            tensor = [each for value in values.values() for each in plain_tensors(value)][at]
            target.copy_(as_bytes(tensor)[start : start + len(target)])

        return TensorSource(form.shape, form.dtype, write, layer.version)

    return [source(*each) for each in enumerate(each for form in forms.values() for each in form.plain_forms())]
