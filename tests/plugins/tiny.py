"""Tiny random models of many architectures, and their plain twins."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import qgen

IDS = torch.arange(5, 89, 7)[None]
TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BASE = TOKENS | {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
MHA = BASE | {"intermediate_size": 128, "max_position_embeddings": 64}
TEXT = MHA | {"num_key_value_heads": 1}
HEADS = TEXT | {"head_dim": 32}
# Every token takes every expert, so that no rounding changes the routing.
LOCAL = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 3}
MOE = TEXT | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1}
ROUTED |= {"moe_intermediate_size": 32, "first_k_dense_replace": 0}
LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 32,
}
EYE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
EYE |= {"image_size": 16, "patch_size": 8}
PAIR = TOKENS | {"d_model": 64, "decoder_start_token_id": 1}
PAIR |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
T5 = TOKENS | {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2}
GPT = TOKENS | {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 16}
SPEECH = {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16}
SPEECH |= {"suppress_tokens": None, "begin_suppress_tokens": None}
SCAN = {"num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 8}
HYBRID = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}

ARCHITECTURES = {
    "LlamaForCausalLM": TEXT,
    "MistralForCausalLM": TEXT,
    "Qwen2ForCausalLM": TEXT | {"tie_word_embeddings": True},
    "Qwen3ForCausalLM": HEADS,
    "Gemma2ForCausalLM": HEADS,
    "Phi3ForCausalLM": TEXT,
    "Starcoder2ForCausalLM": TEXT,
    "GPTNeoXForCausalLM": MHA,
    "FalconForCausalLM": BASE,
    "GPT2LMHeadModel": GPT,
    "GPTJForCausalLM": GPT | {"rotary_dim": 16},
    "OPTForCausalLM": BASE | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "BloomForCausalLM": BASE,
    "BertForMaskedLM": MHA,
    "NomicBertForMaskedLM": MHA,
    "MixtralForCausalLM": LOCAL,
    "Qwen2MoeForCausalLM": MOE | {"shared_expert_intermediate_size": 64},
    "Qwen3MoeForCausalLM": MOE,
    "OlmoeForCausalLM": TEXT | {"num_experts": 3, "num_experts_per_tok": 3},
    "DeepseekV3ForCausalLM": MHA | ROUTED | LATENT | {"num_key_value_heads": 2},
    "GraniteMoeForCausalLM": LOCAL,
    "GptOssForCausalLM": LOCAL | {"head_dim": 32, "intermediate_size": 64},
    "Llama4ForCausalLM": LOCAL | {"head_dim": 32, "intermediate_size": 64, "intermediate_size_mlp": 64},
    "MambaForCausalLM": TOKENS | {"hidden_size": 64, "num_hidden_layers": 1, "time_step_rank": 32},
    "Mamba2ForCausalLM": TOKENS | {"hidden_size": 64, "num_hidden_layers": 1} | SCAN,
    "JambaForCausalLM": TEXT | HYBRID | {"num_experts": 2, "mamba_dt_rank": 32},
    "T5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": PAIR | {"max_position_embeddings": 32},
    "WhisperForConditionalGeneration": PAIR | SPEECH,
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": EYE | {"model_type": "clip_vision_model"},
        "image_token_index": 90,
        "vision_feature_layer": -1,
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": HEADS,
        "vision_config": EYE | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": 90,
    },
}


@torch.no_grad()
def build(name, **changes):
    """Its matrices are large enough for each of them to show in the logits."""
    torch.manual_seed(0)
    kind = getattr(hf, name)
    model = kind(kind.config_class(**json.loads(json.dumps(ARCHITECTURES[name] | changes))))
    for own, parameter in model.named_parameters():
        if parameter.ndim > 1 or own.endswith("bias"):
            parameter.normal_(0, 0.1)
    return model.eval()


@torch.no_grad()
def logits(model):
    noise, inputs = torch.Generator().manual_seed(0), {"input_ids": IDS}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(1, 8, 16, generator=noise)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS
    if hasattr(model.config, "vision_config"):
        inputs["input_ids"] = torch.tensor([[5, 90, 90, 90, 90, 7, 8]])
        inputs["pixel_values"] = torch.randn(1, 3, 16, 16, generator=noise)
    return model(**inputs, use_cache=False).logits


def error(found, wanted):
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()


def quantized(model):
    """The names of the weights that it holds quantized."""
    layers = (qgen.QuantizedLinear, qgen.QuantizedExperts)
    found = ((path, module) for path, module in model.named_modules() if isinstance(module, layers))
    return {f"{path}.{name}" for path, module in found for name in module.quantized_weights}


def decoded(kind, folder, plain):
    """transformers' own model of a quantized folder's values."""
    checkpoint, values = qgen.checkpoints.load(folder), {}
    for name, x in checkpoint.items():
        x = x if torch.is_tensor(x) else qgen.dequantize(x, torch.float32)
        values[name] = x.mT if checkpoint.transposed(name) else x
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    model, report = kind.from_pretrained(write(plain, values, config), output_loading_info=True)
    assert not report["missing_keys"]
    return model


def stored(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir()
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
