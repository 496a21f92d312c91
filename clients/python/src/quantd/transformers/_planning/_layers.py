"""What each parameter of a model is, read from the model itself on the meta device."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.pytorch_utils import Conv1D

EMBEDDING = "an embedding"
HEAD = "the head"
TIED = "tied to another weight"
ROUTER = "a router"
CONVOLUTION = "a convolution"
FUSED_EXPERTS = "experts that transformers loads only in float"
NOT_LINEAR = "not the weight of a Linear layer"

# vLLM joins each of these sets of siblings into one layer, and refuses a set whose members differ in scheme.
_FUSED_BY_VLLM = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def owner(parameter: str) -> str:
    """The name of the module that holds `parameter`."""
    return parameter.rpartition(".")[0]


def lineage(name: str) -> Iterator[str]:
    """`name`, and the names of the modules that it lies in."""
    while name:
        yield name
        name = owner(name)


def partners(weight: str) -> str:
    """A name that the weights share which vLLM joins into one layer. Each expert's are a set of their own."""
    parent, _, layer = owner(weight).rpartition(".")
    return next((f"{parent}.{members}" for members in _FUSED_BY_VLLM if layer in members), weight)


def leads_partners(weight: str) -> bool:
    """Whether vLLM puts the rows of another layer after this weight's."""
    return any(owner(weight).rpartition(".")[2] in members[:-1] for members in _FUSED_BY_VLLM)


def fused_set(parameter: str) -> str:
    """A name that all the weights share which must be quantized alike or not at all."""
    experts = re.match(r"(.*\bexperts)\.(\d+\..*|\w+)$", parameter)
    return experts[1] if experts else partners(parameter)


class Layers:
    def __init__(self, model: Any):
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        parameters = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(map(id, parameters.values()))
        ties = model.all_tied_weights_keys
        self._tied = {*ties, *ties.values(), *(name for name, each in parameters.items() if uses[id(each)] > 1)}
        self._parameters = parameters
        head = model.get_output_embeddings()
        self._head = set(head.modules()) if isinstance(head, nn.Module) else set()
        self._base = set(model.base_model.modules())

    def is_linear(self, parameter: str) -> bool:
        return isinstance(self.modules[owner(parameter)], nn.Linear)

    def lies_in(self, module: str, kind: Any) -> bool:
        return any(isinstance(self.modules[name], kind) for name in lineage(module))

    def is_head(self, module: str) -> bool:
        """A head is what a task adds to the base model. A tower or a list of layers beside that is not one."""
        is_body = self.modules[module] in self._base or self.lies_in(module, (PreTrainedModel, nn.ModuleList))
        return not is_body or self.modules[module] in self._head

    def _is_router(self, module: str) -> bool:
        if any(re.search("Router|TopKGat", type(self.modules[name]).__name__) for name in lineage(module)):
            return True
        if "router" in module:
            return True
        # Elsewhere a "gate" may be a full layer of an MLP or of attention, so only one beside experts counts.
        return any(
            re.search(r"(\b|_)(gate|wg)$", name)
            and any("expert" in each for each in self.modules[owner(name)]._modules)
            for name in lineage(module)
        )

    def why_kept(self, parameter: str, *, is_expert: bool) -> str | None:
        """Why the matrix must stay in float, or None. With `is_expert`, the checkpoint has a matrix for each expert."""
        name = owner(parameter)
        module = self.modules[name]
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return EMBEDDING
        if isinstance(module, nn.modules.conv._ConvNd):
            return CONVOLUTION
        if isinstance(module, nn.Linear) and self.is_head(name):
            return HEAD
        if parameter in self._tied:
            return TIED
        if self._is_router(name):
            return ROUTER
        if parameter not in self._parameters:
            return NOT_LINEAR
        holds_experts = "expert" in f"{name} {type(module).__name__}".lower()
        is_layer = isinstance(module, nn.Linear | Conv1D) or (holds_experts and self._parameters[parameter].ndim == 3)
        if is_expert or (is_layer and parameter.endswith(".weight")):
            return None
        return FUSED_EXPERTS if holds_experts and self._parameters[parameter].ndim > 1 else NOT_LINEAR

    def needs_floats_at_load(self, parameters: Collection[str], *, is_packed: bool) -> bool:
        """Whether the loader must dequantize these weights at once. By default it waits for the first `forward`."""
        model = self.model
        weights = [name for name in parameters if name.endswith(".weight")]
        if not all(map(self.is_linear, weights)):
            return True
        # These run a part of the model without calling its own `forward` first.
        if model.can_generate():
            if model.config.is_encoder_decoder or type(model).generate is not GenerationMixin.generate:
                return True
        elif any(re.fullmatch(r"get_\w+_features|encode|decode", name) for name in dir(type(model))):
            return True
        return is_packed and not self._initializes_without(weights)

    def _initializes_without(self, weights: Collection[str]) -> bool:
        """A packed layer has no `weight`, and the loader runs each model's `_init_weights`, which may reach for it."""
        modules = [self.modules[owner(name)] for name in weights]
        taken = [module._parameters.pop("weight") for module in modules]
        for module in self.model.modules():
            module._is_hf_initialized = False
        for tensor in self.model.state_dict(keep_vars=True).values():
            tensor._is_hf_initialized = True
        try:
            self.model.initialize_weights()
        except Exception:
            return False
        finally:
            for module, weight in zip(modules, taken, strict=True):
                module.weight = weight
        return True
