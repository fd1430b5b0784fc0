"""What `--quantization qgen` and `--kv-cache-dtype qgen` stand for."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from qgen_vllm import NAME, unsupported


class Config(QuantizationConfig):  # type: ignore[misc]
    """Workers get it by pickle, and each then opens the checkpoint itself."""

    def __init__(self, is_stored: bool = False) -> None:
        super().__init__()
        if reason := unsupported():
            raise ValueError(reason)
        self.is_stored = is_stored
        self._loading: Any = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls(is_stored=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loading": None}

    @property
    def loading(self) -> Any:
        from qgen.plugins.vllm.loading import Loading

        self._loading = self._loading or Loading(self.is_stored)
        return self._loading

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self.loading.method(self, layer, prefix)

    def get_checkpoint_weight_mapper(self) -> Any:
        return self.loading.mapper()

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


class CacheDtype:
    """Bytes, which the attention backend lays out."""

    name = NAME

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM
