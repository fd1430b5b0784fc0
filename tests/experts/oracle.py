"""An expert layer as a float64 loop over the experts."""

import torch
import torch.nn.functional as F

from tests.support import DEVICE, normal


def routing(tokens, experts, choices, seed=0):
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return scores.topk(choices)


def weights(experts, hidden, inner):
    """Each expert has a size of its own, so that another's scale shows."""
    sizes = 1.5 ** torch.arange(experts, device=DEVICE).remainder(4)[:, None, None]
    w13, w2 = normal(experts, 2 * inner, hidden, seed=1), normal(experts, hidden, inner, seed=2)
    return w13 * sizes / hidden**0.5, w2 / sizes / inner**0.5


def each_choice(x, w13, w2, factors, ids, rounded=(None, None), activation=F.silu, on_input=False):
    """[tokens, choices, hidden]. `rounded` has what the input of each product goes through."""
    first, second = (each or (lambda rows: rows) for each in rounded)
    inputs, factors = first(x).double(), factors.double()[..., None]
    both = inputs.new_zeros(*ids.shape, w13.shape[1])
    for expert, w in enumerate(w13.double()):
        both[ids == expert] = inputs[(ids == expert).nonzero()[:, 0]] @ w.T
    gate, up = (both * (factors if on_input else 1)).chunk(2, -1)
    middle = second((activation(gate) * up).to(x.dtype).flatten(0, 1)).double().unflatten(0, ids.shape)
    found = inputs.new_zeros(*ids.shape, x.shape[-1])
    for expert, w in enumerate(w2.double()):
        found[ids == expert] = middle[ids == expert] @ w.T
    return found * (1 if on_input else factors)
