"""KV caches in any scheme that fits: paged, MLA, and lists of chunks. docs/kv.md is their manual."""

from qgen.kv.attention import attend, attend_mla
from qgen.kv.chunks import dequantize_chunks
from qgen.kv.mla import gather_mla, store_mla
from qgen.kv.paged import allocate, gather, store
from qgen.kv.scales import Scales, remap_scale_name, resolve_query_scale, resolve_scales

__all__ = [
    "Scales",
    "allocate",
    "attend",
    "attend_mla",
    "dequantize_chunks",
    "gather",
    "gather_mla",
    "remap_scale_name",
    "resolve_query_scale",
    "resolve_scales",
    "store",
    "store_mla",
]
