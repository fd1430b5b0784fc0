"""qgen's keys of vLLM's `--additional-config`, and the engine's features that qgen refuses."""

from dataclasses import dataclass, fields
from typing import Any

from qgen.compiler.named import one_scheme
from qgen.runtime.core.scheme import Scheme

PREFIX = "qgen_"


@dataclass(frozen=True)
class Settings:
    weights: Scheme | None = None
    activations: Scheme | None = None
    kv: Scheme | None = None
    skip: tuple[str, ...] = ()


def settings_of(config: Any) -> Settings:
    given = config.additional_config if isinstance(config.additional_config, dict) else {}
    own = {name.removeprefix(PREFIX): value for name, value in given.items() if name.startswith(PREFIX)}
    known = [each.name for each in fields(Settings)]
    if unknown := [name for name in own if name not in known]:
        keys = ", ".join(PREFIX + name for name in known)
        raise ValueError(f"--additional-config has {PREFIX}{unknown[0]}, but qgen's keys are {keys}")
    skip = own.pop("skip", ())
    schemes = {name: one_scheme(str(word)) for name, word in own.items()}
    return Settings(**schemes, skip=(skip,) if isinstance(skip, str) else tuple(skip))


def check_features(config: Any) -> None:
    refused = {
        "LoRA": config.lora_config is not None,
        "speculative decoding": config.speculative_config is not None,
        "MLA": config.model_config.use_mla,
    }
    for feature, is_used in refused.items():
        if is_used:
            raise ValueError(f"qgen's quantized weights do not support {feature} in vLLM")
