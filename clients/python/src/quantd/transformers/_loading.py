"""Loading a model's folder as its user would."""

from __future__ import annotations

import codecs
import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ._errors import summary
from ._folder import read_json


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the libraries' warnings and progress bars. Those of compressed-tensors have no switch."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    saved = read_json(folder / "config.json")
    if (folder / "config.json").read_bytes().startswith(codecs.BOM_UTF8):
        raise ValueError(f"{folder / 'config.json'} starts with a BOM, which transformers refuses; save it without one")
    if saved.get("auto_map") and saved.get("model_type") not in transformers.CONFIG_MAPPING and not trust_remote_code:
        raise _needs_trust(folder)
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ValueError(
            f"transformers {transformers.__version__} cannot read {folder / 'config.json'} "
            f"({summary(error)}); mend that file, or upgrade transformers"
        ) from error


def _needs_trust(folder: Path) -> ValueError:
    return ValueError(
        f"the model in {folder} runs code of its own; read that code, and allow it with "
        "trust_remote_code=True or --trust-remote-code"
    )


def model_class(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    """The class that saved the model, as its config names it."""
    name = (config.architectures or [None])[0]
    own = [path for auto, path in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel")]
    if own and trust_remote_code:
        found = get_class_from_dynamic_module(next((p for p in own if p.endswith(f".{name}")), own[0]), folder)
        found.register_for_auto_class()
        return found
    if name and hasattr(transformers, name):
        return getattr(transformers, name)
    if own:
        raise _needs_trust(folder)
    # Older configs name no class, or spell it in another way, as in LLaMAForCausalLM.
    is_causal = name and name.endswith("ForCausalLM")
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING if is_causal else transformers.MODEL_MAPPING
    if type(config) in mapping:
        found = mapping[type(config)]
        return found[0] if isinstance(found, tuple) else found
    raise ValueError(
        f"transformers {transformers.__version__} has no class for the model in {folder}; name one "
        'under "architectures" in its config.json, or upgrade transformers'
    )


def load(folder: Path, *, trust_remote_code: bool = False, **options: Any) -> Any:
    """What a plain `from_pretrained(folder, **options)` gives, for a float folder or a quantized one."""
    with quietly():
        config = read_config(folder, trust_remote_code)
        return model_class(folder, config, trust_remote_code).from_pretrained(folder, **options)
