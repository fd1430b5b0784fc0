"""What the tests of caches share."""

import torch

from tests.support import DEVICE


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def entry(kv_c, k_pe):
    """The 656 bytes of each token, and the values that they stand for."""
    groups = kv_c.float().unflatten(1, (4, 128))
    scale = (groups.abs().amax(2, keepdim=True).double() / 448).clamp(min=1e-4).log2().ceil().exp2().float()
    codes = (groups / scale).to(torch.float8_e4m3fn)
    parts = [codes.flatten(1), scale.flatten(1), k_pe.contiguous()]
    values = torch.cat([(codes.float() * scale).flatten(1), k_pe.float()], 1)
    return torch.cat([part.view(torch.uint8) for part in parts], 1), values
