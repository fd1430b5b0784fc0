"""Times vLLM on random weights of Llama 8B's sizes, in its own formats and in qgen's.

The engines start side by side, in vLLM's default mode, and are then timed one at a time. They load one bf16
checkpoint of 16 GB from the temporary folder, except for vLLM's own formats, whose weights are made up.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256,
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 8192,
}  # fmt: skip
CONTEXT, STEPS, PREFILL, BATCHES, ROUNDS = 128, 48, 4096, (1, 32), 5
MARK = "RESULT "


def theirs(format: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config: dict[str, Any] = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    config |= {"config_groups": {"all": group}}
    return {"load_format": "dummy", "hf_overrides": {"quantization_config": config}}


def ours(**schemes: str) -> dict[str, Any]:
    cache = {"kv_cache_dtype": "qgen", "attention_backend": "QGEN"} if "kv" in schemes else {}
    return {"quantization": "qgen", "additional_config": {f"qgen_{k}": v for k, v in schemes.items()}} | cache


FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
ENGINES = {
    "vLLM, bf16": {},
    "vLLM, FP8": theirs("float-quantized", FP8, FP8 | {"strategy": "token", "dynamic": True}),
    "qgen, FP8": ours(weights="fp8_token", activations="fp8_token"),
    "vLLM, INT4": theirs("pack-quantized", INT4),
    "qgen, INT4": ours(weights="int4_group128"),
    "qgen, fp5.qg": ours(weights=str(Path(__file__).parents[1] / "examples" / "fp5.qg")),
    "qgen, INT4 and an NVFP4 cache": ours(weights="int4_group128", kv="nvfp4"),
}  # fmt: skip


def write_checkpoint(folder: str) -> None:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODEL))
    model.save_pretrained(folder, max_shard_size="2GB")
    del model
    torch.cuda.empty_cache()


def engine(name: str, folder: str) -> None:
    import vllm

    options = {
        "skip_tokenizer_init": True, "attention_backend": "TRITON_ATTN",
        "max_model_len": PREFILL + 16, "max_num_batched_tokens": PREFILL + 16, "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False, "gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 30,
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
    }  # fmt: skip
    input()  # the checkpoint is written
    llm = vllm.LLM(folder, **options | ENGINES[name])

    def seconds(batch: int, tokens: int, steps: int) -> float:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": list(range(1, tokens + 1))}] * batch, sampling, use_tqdm=False)
        return time.perf_counter() - start

    def median(*arguments: int) -> float:
        return 1000 * statistics.median(seconds(*arguments) for _ in range(ROUNDS))

    for each in (*((batch, CONTEXT, 4) for batch in BATCHES), (1, PREFILL, 1)):
        seconds(*each)
    print(f"\n{MARK}{{}}", flush=True)
    input()
    found = {
        f"decode of {n}, ms": (median(n, CONTEXT, 4 + STEPS) - median(n, CONTEXT, 4)) / STEPS for n in BATCHES
    }
    cache = llm.llm_engine.vllm_config.cache_config
    found |= {
        "prefill, ms": median(1, PREFILL, 1),
        "tokens in 1 GiB": cache.num_gpu_blocks * cache.block_size,
    }
    found["peak GiB"] = torch.cuda.max_memory_allocated() / 2**30
    print(f"\n{MARK}{json.dumps({key: round(value, 3) for key, value in found.items()})}", flush=True)
    os._exit(0)  # an engine in this process can hang as it ends


def _result(name: str, process: "subprocess.Popen[str]") -> str | None:
    assert process.stdout is not None
    for line in process.stdout:
        if line.startswith(MARK):
            return line.removeprefix(MARK).strip()
        if "Model loading took" in line:
            print(f"{name}: {line[line.index('Model loading took') :]}", end="")
        print(line, end="", file=sys.stderr)
    return None


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started = {
            n: subprocess.Popen([sys.executable, __file__, n, folder], env=settings, **pipes) for n in ENGINES
        }
        write_checkpoint(folder)
        for process in started.values():
            print(file=process.stdin, flush=True)
        ready = [name for name, process in started.items() if _result(name, process)]
        for name, process in started.items():
            if name in ready:
                print(file=process.stdin, flush=True)
            print(f"{name}: {_result(name, process) or 'failed'}", flush=True)
            process.wait()  # its end would disturb the next one's times


if __name__ == "__main__":
    engine(*sys.argv[1:]) if sys.argv[1:] else main()
