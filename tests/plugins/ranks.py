"""One rank of vLLM's layers over gloo, as `python -m tests.plugins.ranks JOB`. It saves its weights."""

import json
import sys

import torch

import qgen
from tests.plugins import engine_on_cpu


def held(model, rank, ranks, **options):
    """By layer, dequantized; or what was wrong."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized
    from vllm.model_executor.model_loader import get_model

    usual = {"attention_backend": "QGEN", "enforce_eager": True, "skip_tokenizer_init": True}
    config = EngineArgs(model, tensor_parallel_size=ranks, **usual, **options).create_engine_config()
    with set_current_vllm_config(config):
        destroy_model_parallel()  # a mixture has more groups
        ensure_model_parallel_initialized(ranks, 1, backend="gloo")
        try:
            layers = get_model(vllm_config=config).named_modules()
        except ValueError as error:
            return str(error)
    return {
        f"{name.removesuffix('.qgen')}:{own}": qgen.dequantize(q)
        for name, layer in layers
        if name.endswith(".qgen")
        for own, q in layer.quantized_weights.items()
    }


def main(folder, rank, ranks, jobs):
    engine_on_cpu.install()
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment

    import qgen_vllm

    qgen_vllm.register()
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(ranks, rank, f"file://{folder}/meeting", rank, "gloo")
    torch.save([held(rank=rank, ranks=ranks, **job) for job in jobs], f"{folder}/{rank}.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
