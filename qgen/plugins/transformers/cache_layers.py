"""One layer of a quantized cache, with the methods that transformers calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from qgen.plugins.transformers.cache_scales import Range
from qgen.plugins.transformers.pages import Pages
from qgen.runtime.core.scheme import Scheme

LayerScales = Sequence[list[float] | None]


class _NoBackward(torch.autograd.Function):
    """Without it, a backward pass would silently leave out the keys' and values' projections."""

    @staticmethod
    def forward(ctx: Any, keys: Tensor, values: Tensor, *sources: Tensor) -> tuple[Tensor, Tensor]:
        return keys.detach(), values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("no gradient passes through a QuantizedCache: train without it")


class AttentionLayer(CacheLayerMixin):  # type: ignore[misc]
    is_compileable = False
    is_croppable = True
    supports_early_init = False

    def __init__(
        self, schemes: Sequence[Scheme], scales: LayerScales = (None, None), window: int | None = None
    ) -> None:
        self.sliding_window, self.is_sliding = window, window is not None
        self.ranges = [Range(*each) for each in zip(schemes, scales, strict=True)]
        self.is_initialized = self.record_past = False
        self.runs: list[Pages] = []
        """Tokens that outgrow the static fields start a new run, so none clips or is quantized twice."""

    @property
    def keys(self) -> Tensor | None:
        return self._read(self._first_seen())[0] if self.runs else None

    @property
    def values(self) -> Tensor | None:
        return self._read(self._first_seen())[1] if self.runs else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pages wait for tokens, which may decide their static fields."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        states, first = (key_states, value_states), self._first_seen()
        self._check(*states)
        if not key_states.shape[2]:
            return self._read(first) if self.runs else states
        last = self.runs[-1].ranges if self.runs else self.ranges
        ranges = [each.covering(x) for each, x in zip(last, states, strict=True)]
        if not self.runs or ranges != last:
            self.runs.append(Pages(ranges, states, self.get_seq_length()))
        self.is_initialized = True
        self.runs[-1].append(key_states.detach(), value_states.detach())
        found = self._read(first)
        if key_states.requires_grad or value_states.requires_grad:
            found = _NoBackward.apply(*found, *states)
        if not self.record_past:
            self._forget()
        return found

    def _check(self, key: Tensor, value: Tensor) -> None:
        if key.ndim != 4 or value.ndim != 4 or key.shape[::2] != value.shape[::2]:
            raise ValueError(
                "a QuantizedCache takes keys and values of [sequences, heads, tokens, head size], "
                f"not {list(key.shape)} and {list(value.shape)}"
            )
        if self.runs and len(key) != self.runs[-1].sequences:
            raise ValueError(
                f"the cache holds {self.runs[-1].sequences} sequences, not {len(key)}: "
                "call its reset or batch_repeat_interleave first"
            )

    def _first_seen(self, removed: int = 0) -> int:
        """The earliest position that the next token attends to."""
        if self.sliding_window is None:
            return 0
        return max(self.get_seq_length() - removed - self.sliding_window + 1, 0)

    def _read(self, first: int) -> tuple[Tensor, Tensor]:
        found = [run.read(first) for run in self.runs if run.end >= first]
        keys, values = found[0] if len(found) == 1 else (torch.cat(x, 2) for x in zip(*found, strict=True))
        return keys, values

    def _forget(self) -> None:
        if first := self._first_seen():
            self.runs = [run for run in self.runs if run.end >= first]
            self.runs[0].forget(first)

    def get_seq_length(self) -> int:
        return self.runs[-1].end if self.runs else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_seen()
        return self.get_seq_length() - first + query_length, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Tokens that leave the window stay until the next `crop`."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if (removed := -int(tokens_to_remove)) < 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        if (end := self.get_seq_length() - removed) <= 0:
            return AttentionLayer.reset(self)
        if self._first_seen(removed) < self.runs[0].start:
            raise RuntimeError("crop needs tokens that left the window: call activate_past_recording first")
        self.runs = [run for run in self.runs if run.start < end] or self.runs[:1]
        self.runs[-1].end = end
        self._forget()

    def reset(self) -> None:
        self.runs, self.is_initialized = [], False

    def batch_select_indices(self, indices: Tensor) -> None:
        for run in self.runs:
            run.select(torch.as_tensor(indices))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        AttentionLayer.batch_select_indices(self, beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        for run in self.runs:
            run.select(torch.arange(run.sequences).repeat_interleave(repeats))


class HybridLayer(LinearAttentionLayer, AttentionLayer):  # type: ignore[misc]
    """Attention beside a recurrent state, which stays plain."""

    is_compileable = False

    def __init__(
        self, schemes: Sequence[Scheme], scales: LayerScales, window: int | None, states: int
    ) -> None:
        AttentionLayer.__init__(self, schemes, scales, window)
        LinearAttentionLayer.__init__(self, number_of_states=states)

    get_seq_length = AttentionLayer.get_seq_length
    get_max_length = AttentionLayer.get_max_length

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        AttentionLayer.reset(self)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        AttentionLayer.reorder_cache(self, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        AttentionLayer.crop(self, tokens_to_remove)
