"""Watches a model run, to find the products with a weight that are made outside the layers that are hooked."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, handle_torch_function

from . import _forwards, _layers
from ._sources import Sources

# These patterns match the names of torch's functions, without their outer underscores.
_PLAIN_PRODUCT = re.compile(
    r"(linalg_|r)?matmul|[bs]?mm|mv|v?dot|inner|einsum|tensordot|chain_matmul|linalg_(multi_dot|vecdot)"
)
# The first argument of these is the input or a bias, and any vector is a bias.
_LAYER_PRODUCT = re.compile(
    r"(bi)?linear|\w*conv(\dd|_transpose\dd|olution|_tbc)\w*|b?addb?m[mv]|multi_head_attention_forward"
    r"|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?"
)
_FUSED_PRODUCT = re.compile(r"\w*(grouped_mm|scaled_mm|sparse_mm|gemm|matmul|moe|experts)\w*")
_NOT_A_WEIGHT = re.compile(r"embedding(_bag)?|new_\w+|\w+_like")  # Their results are activations.
_CONVERSION = re.compile(r"to|\w+_as")  # Their other tensors give only a dtype, a device or a shape.
_SCALING = re.compile(r"r?mul|(true)?div")


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _weight_names(layer: str, module: nn.Module) -> set[str]:
    """A weight may be computed from other tensors, such as `weight_g` and `weight_v`, and those count too."""
    starts = tuple(weight.attribute for weight in _layers.weights_of(module).values())
    names = (name for name, _ in (*module.named_parameters(), *module.named_buffers()))
    return {_layers.join(layer, name) for name in names if name.removeprefix("parametrizations.").startswith(starts)}


def _has_fast_path(module: nn.Module) -> bool:
    """Whether torch has a fused way to run the module, which it gives up while a mode such as Watcher is active.

    Only torch's own encoders and attention count. All their products are known, so they need no watching.
    """
    if not _layers.runs_as(module, nn.TransformerEncoder):
        return _layers.is_attention(module)
    return all(
        _layers.runs_as(layer, nn.TransformerEncoderLayer) and _layers.is_attention(layer.self_attn)
        for layer in module.layers
    )


def _call_unwatched(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `forward` as if no Watcher were active, so that it can take its fast path.

    torch suspends a mode while the mode handles a call. So all of `forward` is handed to the mode as a single call.
    """
    whole = functools.partial(forward, *args, **kwargs)
    # A mode that was entered later, such as torch.export's, would get the call, and miss all that is done in it.
    return handle_torch_function(whole, ()) if isinstance(_get_current_function_mode(), Watcher) else whole()


class Watcher(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Follows each weight through transposes, slices and casts, and notes it if it reaches a product unhooked."""

    def __init__(self, model: nn.Module, hooked: Mapping[str, nn.Module]):
        super().__init__()
        self._model = model
        self._hooked = hooked
        # For each tensor that does not depend on the model's input, the names of the weights that it is made from.
        self._sources = Sources()
        self._expected: set[str] = set()  # The weights of layers that are running, or that were left out on purpose.
        self._unseen: set[str] = set()
        self._find_weights()

    def _find_weights(self) -> None:
        names: dict[torch.Tensor, set[str]] = {}  # A tied weight has several.
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, set()).add(name)
        for name, buffer in self._model.named_buffers():
            is_matrix = not nn.parameter.is_lazy(buffer) and buffer.ndim > 1 and buffer.is_floating_point()
            names[buffer] = {name} if is_matrix else set()
        for tensor, found in names.items():
            self._sources.set(tensor, frozenset(found))

    def _sources_of(self, tensor: torch.Tensor) -> frozenset[str] | None:
        if isinstance(tensor, nn.Parameter) and self._sources.get(tensor) is None:
            self._sources.set(tensor, frozenset())  # A parameter of some other model has no name here.
            self._find_weights()  # accelerate makes a new parameter each time that it loads one.
        return self._sources.get(tensor)

    def _check(self, operands: list[torch.Tensor]) -> None:
        for operand in operands:
            if (sources := self._sources_of(operand)) and not sources & self._expected:
                self._unseen |= sources

    def _follow(self, name: str, operands: list[torch.Tensor], result: torch.Tensor) -> None:
        found = [(operand, self._sources_of(operand)) for operand in operands]
        weights = [(x, sources) for x, sources in found if sources is not None]
        varying = [x for x, sources in found if sources is None and x.is_floating_point() and x.ndim]
        is_scaled = _SCALING.fullmatch(name) and any(x.ndim > 1 and x.shape == result.shape for x, _ in weights)
        if weights and (is_scaled or not varying):
            self._sources.set(result, frozenset().union(*(sources for _, sources in weights)))
        else:
            self._note_activation(result)

    def _note_activation(self, result: torch.Tensor) -> None:
        """It may be a weight's copy to which an activation was added in place, or have the id of one that is gone."""
        if not isinstance(result, nn.Parameter):
            self._sources.forget(result)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # Some of torch's own functions, such as flex_attention, compile themselves, and this code with them.
        if torch.compiler.is_compiling() or not (results := _tensors(result)):
            return result
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        operands = _tensors((*args, *kwargs.values()))
        if _PLAIN_PRODUCT.fullmatch(name) or _FUSED_PRODUCT.fullmatch(name):
            self._check(operands)
        elif _LAYER_PRODUCT.fullmatch(name):
            self._check([operand for operand in operands[1:] if operand.ndim > 1])
        elif not _NOT_A_WEIGHT.fullmatch(name):
            for each in results:
                self._follow(name, operands[:1] if _CONVERSION.fullmatch(name) else operands, each)
            return result
        for each in results:
            self._note_activation(each)
        return result

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # Neither hooks nor this mode see into TorchScript.
                    own = module.named_parameters(name, recurse=False)
                    self._unseen.update(each for each, parameter in own if parameter.ndim > 1)
                if _has_fast_path(module):
                    hooks.enter_context(_forwards.wrapped(module, _call_unwatched))
                if not _layers.weights_of(module):
                    continue
                names = _weight_names(name, module)
                if name in self._hooked:
                    hooks.enter_context(module.register_forward_pre_hook(self._starter(names), prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._finisher(names)))
                else:
                    self._expected |= names
            thread = threading.get_ident()
            self.__enter__()
            try:
                yield
            finally:
                # torch keeps its modes by thread. Left on in another one, this mode changes no result.
                if threading.get_ident() == thread:
                    self.__exit__(None, None, None)

    def _starter(self, names: set[str]) -> Callable[..., None]:
        return lambda *_: self._expected.update(names)

    def _finisher(self, names: set[str]) -> Callable[..., None]:
        return lambda *_: self._expected.difference_update(names)

    def warnings(self) -> list[str]:
        if not self._unseen:
            return []
        return [
            f"the hooks cannot see the products with {', '.join(sorted(self._unseen))}, so those are not calibrated, "
            "and convert leaves their inputs in float; to include one, have the model call an nn.Linear or a "
            "convolution for it"
        ]
