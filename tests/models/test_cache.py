"""QuantizedCache, against transformers' own cache given rounded keys and values."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache

import qgen
from qgen.models.chain import cache_argument

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2, "eos_token_id": None,
    "pad_token_id": 0,
}  # fmt: skip
KINDS = {
    "llama": {},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4},
}


def tiny(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    ).eval()


def rounded(x, scheme, **fields):
    return qgen.dequantize(qgen.quantize(x.transpose(1, 2), scheme, **fields), x.dtype).transpose(1, 2)


class Rounding(DynamicCache):
    def __init__(self, config, *schemes):
        super().__init__(config=config)
        self.schemes = schemes

    def update(self, key, value, *rest, **options):
        return super().update(*map(rounded, (key, value), self.schemes), *rest, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen2", {"num_beams": 2}),
        ("qwen2", {"prompt_lookup_num_tokens": 3}),
        ("lfm2", {}),
        ("falcon_h1", {"num_beams": 2}),
    ],
)
def test_generate(kind, options):
    model, schemes = tiny(kind), ("fp8_token", "int8_token")
    ids = torch.tensor([[1, 2, 3] * 5, [0] * 6 + [4, 5, 6] * 3])[
        : 1 if "prompt_lookup_num_tokens" in options else 2
    ]
    config = None if kind == "llama" else model.config
    options = options | {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        model.generate(ids, attention_mask=ids != 0, **{cache_argument(model): cache}, **options)
        for cache in (qgen.QuantizedCache(*schemes, config=config), Rounding(model.config, *schemes))
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits)


@pytest.mark.parametrize("window", [None, 20])
def test_growing_cropping_and_reordering(window):
    config = transformers.MistralConfig(**SIZES | {"num_hidden_layers": 1}, sliding_window=window)
    caches = ours, theirs = (
        qgen.QuantizedCache("int8_token", config=config),
        Rounding(config, *["int8_token"] * 2),
    )

    def step(sequences, tokens):
        assert ours.get_mask_sizes(tokens, 0) == theirs.get_mask_sizes(tokens, 0)
        key, value = (torch.randn(sequences, 2, tokens, size).bfloat16() for size in (32, 16))
        torch.testing.assert_close(*(each.update(key, value, 0) for each in caches), rtol=0, atol=0)

    for tokens in (1, 15, 1, 200, 7):
        step(2, tokens)
    assert ours.bits_per_value == pytest.approx(8 + 64 / 48)
    assert ours.nbytes <= 2 * 2 * 56 * (48 if window else 288)
    assert torch.equal(copy.deepcopy(ours).layers[0].keys, theirs.layers[0].keys)
    with pytest.raises(ValueError, match="holds 2 sequences, not 3"):
        step(3, 1)
    if window:
        with pytest.raises(RuntimeError, match="left the window"):
            ours.crop(-100)
    for each in caches:
        each.activate_past_recording()
        each.batch_repeat_interleave(2)
    step(4, 40)
    for each in caches:
        each.crop(-37)
        each.batch_select_indices(torch.tensor([3, 0, 0]))
    step(3, 2)
    for each in caches:
        each.reset()
    step(1, 3)


@pytest.mark.parametrize(("scheme", "error"), [("fp8_head", 0.07), ("nvfp4", 0.2), ("int8_tensor", 0.01)])
def test_static_fields_follow_tokens_that_outgrow_them(scheme, error):
    cache, generator = qgen.QuantizedCache(scheme), torch.Generator().manual_seed(0)
    before = torch.empty(1, 2, 0, 16)
    for size, removed in ((1e-4, 0), (1e4, 3), (1e3, 0), (1e6, 0)):
        x = size * torch.randn(1, 2, 3, 16, generator=generator)
        keys, values = cache.update(x, -x, 0)
        assert torch.equal(keys[:, :, :-3], before)
        assert (
            max((keys[:, :, -3:] - x).abs().max(), (values[:, :, -3:] + x).abs().max())
            < error * x.abs().max()
        )
        cache.crop(-removed)
        before = keys[:, :, : cache.get_seq_length()]


def test_a_checkpoints_scales_are_used_and_saved(folder):
    tiny("llama").save_pretrained("model")
    scales = {"0.self_attn.k_scale": [0.003], "0.self_attn.v_scale": [0.0007]}
    scales |= {"1.self_attn.k_proj.k_scale": [0.002, 0.005], "1.self_attn.v_proj.v_scale": [0.001, 0.004]}
    tensors = load_file(file := "model/model.safetensors")
    save_file(tensors | {f"model.layers.{name}": torch.tensor(x) for name, x in scales.items()}, file)
    model = qgen.load_model("model")
    model.config.save_pretrained("again")
    filled = qgen.quantize_model(tiny("llama"), qgen.checkpoints.load("model"))
    x, (k0, v0, k1, v1) = torch.randn(1, 2, 3, 16), map(torch.tensor, scales.values())
    for config in (model.config, filled.config, transformers.AutoConfig.from_pretrained("again")):
        cache = qgen.QuantizedCache("fp8_head", config=config)
        for layer, pair in enumerate([(k0.expand(2), v0.expand(2)), (k1, v1)]):
            for found, scale in zip(cache.update(x, x, layer), pair, strict=True):
                assert torch.equal(found, rounded(x, "fp8_head", scale=scale.contiguous()))
    keys, _ = qgen.QuantizedCache("nvfp4", config=model.config).update(x, x, 1)
    torch.testing.assert_close(keys, rounded(x, "nvfp4", global_scale=0.005 / 6))


def test_refusals():
    with pytest.raises(ValueError, match="per column"):
        qgen.QuantizedCache("fp8_token", "fp8_column")
    with pytest.raises(ValueError, match="decode-only"):
        qgen.QuantizedCache("longlive_nvfp4")
    with pytest.raises(ValueError, match="no keys and values"):
        qgen.QuantizedCache("fp8_token", config=transformers.MambaConfig())
    x = torch.ones(1, 1, 1, 16, requires_grad=True)
    keys, _ = qgen.QuantizedCache("fp8_token").update(x, x, 0)
    with pytest.raises(RuntimeError, match="no gradient"):
        keys.sum().backward()
    model = tiny("lfm2")
    with pytest.raises(ValueError, match=r"config=model\.config"):
        model.generate(
            torch.tensor([[1]]), max_new_tokens=1, **{cache_argument(model): qgen.QuantizedCache("fp8_token")}
        )


def test_eval(command, llama, text):
    words = "eval", "--on", str(llama), "--device", "cpu", "--kv", "fp8_token"
    rows = json.loads(command(*words, "int8_token", "--text", text, "--kv", "int8_token", "--json").out)["kv"]
    caches = ["fp8_token", "int8_token"]
    assert [(row["weights"], row["name"]) for row in rows] == [
        (w, c) for w in (None, "int8_token") for c in caches
    ]
    model, ids = qgen.load_model(llama, dtype=torch.float32), torch.tensor([list(Path(text).read_bytes())])
    with torch.no_grad():
        exact = model(ids)
        ours = model(
            ids, labels=ids, **{cache_argument(model): Rounding(model.config, "fp8_token", "fp8_token")}
        )
    pair = (each.logits[0, :-1].log_softmax(-1) for each in (ours, exact))
    divergence = F.kl_div(*pair, log_target=True, reduction="batchmean").item()
    assert rows[0]["perplexity"] == pytest.approx(ours.loss.exp().item(), rel=1e-5)
    assert rows[0]["kl_divergence"] == pytest.approx(divergence, rel=0.01)
    assert rows[0]["bits_per_value"] == pytest.approx(8 + 32 / 48)
    assert rows[3]["kl_divergence"] > rows[1]["kl_divergence"]
    assert f"{rows[0]['perplexity']:.3f}" in command(*words, "--text", text).out
    assert "--kv needs --text" in command(*words, status=1).err
    assert "name a scheme" in command(*words[:-2], status=1).err
    assert "does not fit a cache" in command(*words, "--kv", "fp8_column", "--text", text, status=1).err
    assert "--plot needs" in command(*words, "--text", text, "--plot", status=1).err
