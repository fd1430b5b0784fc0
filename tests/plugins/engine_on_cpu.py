"""Lets a vLLM that was built for GPUs run on the CPU: its own CPU platform, less its compiled kernels."""

import os

import torch


def install():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    from vllm.model_executor.custom_op import CustomOp
    from vllm.platforms.cpu import CpuPlatform

    CustomOp.dispatch_forward = lambda self, *rest, **named: self.forward_native
    CpuPlatform.get_attn_backend_cls = classmethod(lambda _, backend, *rest, **named: backend.get_path())
    torch.accelerator.empty_cache = lambda: None
    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
