"""Small models, and their plain twins with rounded weights."""

import copy

import torch

import qgen

IDS = torch.arange(5, 89, 7)[None]
SMALL = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def error(found, expected):
    assert found.shape == expected.shape
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm())


@torch.no_grad()
def tiny(kind, **settings):
    """Its matrices are large enough for each to show in the logits."""
    import transformers

    torch.manual_seed(0)
    sizes = {k: v for k, v in (SMALL | settings).items() if v is not None}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name.endswith("bias"):
            parameter.normal_(0, 0.1)
    return model.eval()


def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def rounded(x, scheme):
    return qgen.dequantize(qgen.quantize(x.detach(), scheme), x.dtype)


@torch.no_grad()
def twin(model, scheme, names, transposed=()):
    """A copy whose parameters that end in one of `names` are rounded."""
    model = copy.deepcopy(model)
    for name, w in model.named_parameters():
        if name.endswith(transposed):
            w.copy_(rounded(w.mT, scheme).mT)
        elif name.endswith(names):
            w.copy_(rounded(w, scheme))
    return model
