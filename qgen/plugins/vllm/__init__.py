"""Serving with vLLM. `qgen_vllm` registers it."""
