"""Runs a job in a real vLLM, as `python -m tests.plugins.engine JOB`, and prints its results as JSON."""

import json
import os
import sys

import torch

PROMPTS = [list(range(3, 60)), [*range(3, 40), *range(100, 109)], [7, 1, 200, 9, 7, 1, 200, 9, 7]]
NEW_TOKENS = 6
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def set_up():
    os.environ.update(SETTINGS)
    if not torch.cuda.is_available():
        from tests.plugins import engine_on_cpu

        engine_on_cpu.install()
    import qgen_vllm

    qgen_vllm.register()


def score(llm):
    """Each sequence's tokens and their log-probabilities: the prompt's, and those that it decodes."""
    from vllm import SamplingParams

    common = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    prompts, found = [{"prompt_token_ids": each} for each in PROMPTS], []
    read = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, **common), use_tqdm=False)
    decoded = llm.generate(
        prompts, SamplingParams(max_tokens=NEW_TOKENS, logprobs=0, **common), use_tqdm=False
    )
    for prompt, first, second in zip(PROMPTS, read, decoded, strict=True):
        tokens = [*prompt, *second.outputs[0].token_ids]
        steps = [*first.prompt_logprobs[1:], *second.outputs[0].logprobs]
        found.append([tokens, [step[token].logprob for step, token in zip(steps, tokens[1:], strict=True)]])
    return found


def run(model, reloads=(), sleeps=False, **options):
    """Scores at first, and after each reload. The batches are small, so that prefills come in chunks."""
    import vllm

    small = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 48, "block_size": 16}
    memory = {"gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 4 << 20, "enable_sleep_mode": sleeps}
    usual = {"enforce_eager": True, "attention_backend": "QGEN", "skip_tokenizer_init": True}
    llm = vllm.LLM(model, **usual | small | memory | options)
    os.environ["QGEN_NO_COMPILE"] = "1" if torch.cuda.is_available() else ""
    found = [score(llm)]
    os.environ["QGEN_NO_COMPILE"] = ""
    for folder in reloads:
        if sleeps:
            llm.sleep(level=2), llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        llm.reset_prefix_cache()
        found.append(score(llm))
    return {"scores": found, "blocks": llm.llm_engine.vllm_config.cache_config.num_gpu_blocks}


if __name__ == "__main__":
    set_up()
    print(f"\n{json.dumps(run(**json.loads(sys.argv[1])))}", flush=True)
    os._exit(0)  # an engine in this process can hang as it ends
