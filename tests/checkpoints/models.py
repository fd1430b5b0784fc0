"""Tiny models of many architectures."""

import transformers as hf

SMALL = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1,
}  # fmt: skip
# Every token takes every expert, so that no rounding changes the routing.
ROUTED = SMALL | {"num_local_experts": 2, "num_experts_per_tok": 2}
EYE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, tie_word_embeddings=True)),
    "pythia": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SMALL)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=4)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**ROUTED)),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**SMALL, moe_intermediate_size=192, num_experts=2, num_experts_per_tok=2)
    ),
    "llama4": lambda: hf.Llama4ForCausalLM(
        hf.Llama4TextConfig(**ROUTED, head_dim=32, intermediate_size_mlp=128)
    ),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**ROUTED, head_dim=32)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            vocab_size=96, d_model=64, num_mel_bins=8, max_source_positions=8, encoder_layers=1,
            encoder_attention_heads=4, decoder_attention_heads=4, encoder_ffn_dim=64, decoder_ffn_dim=64,
            decoder_layers=1, pad_token_id=0, decoder_start_token_id=1, begin_suppress_tokens=None,
        )
    ),
    "gemma3": lambda: hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(
            text_config=SMALL | {"head_dim": 32}, vision_config=EYE | {"image_size": 16, "patch_size": 8},
            mm_tokens_per_image=4,
        )
    ),
}  # fmt: skip
