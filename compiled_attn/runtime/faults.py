"""Wrong arguments that only a GPU can see. Its kernel leaves a word in host memory, and the next call raises.

The word holds a `Fault`, and above that the number of the sequence. Nothing waits for the GPU.
"""

from __future__ import annotations

import ctypes
import enum
import types

import torch
from torch import Tensor

from compiled_attn.problem.layout import Layout

FAULT_BITS = 8
# The word, as a launch description points to it.
FAULT_WORD = Layout(torch.int32, (), (), variable="fault_word")
# The length that an append gives a sequence whose fault it has reported. Attention then only makes its rows NaN.
REPORTED_LENGTH = 1 - 2**31


class Fault(enum.IntEnum):
    CU_SEQLENS_Q = 1
    CU_SEQLENS_K = enum.auto()
    CU_SEQLENS_K_NEW = enum.auto()
    SEQUSED_Q = enum.auto()
    SEQUSED_K = enum.auto()
    CACHE_SEQLENS = enum.auto()
    CACHE_LEFTPAD = enum.auto()
    CACHE_BATCH_IDX = enum.auto()
    PAGE_TABLE = enum.auto()
    ROTARY = enum.auto()
    MASK_SIZE = enum.auto()
    DESCALE = enum.auto()
    SCHEDULE = enum.auto()
    INDEX = enum.auto()
    CU_SEQLENS = enum.auto()
    REPORTED = enum.auto()  # never stored


# What each fault breaks.
RULES = {
    Fault.CU_SEQLENS_Q: "cu_seqlens_q must stay within the packed rows, and never fall",
    Fault.CU_SEQLENS_K: "cu_seqlens_k must stay within the packed rows, and never fall",
    Fault.CU_SEQLENS_K_NEW: "cu_seqlens_k_new must stay within the packed rows, and never fall",
    Fault.SEQUSED_Q: "seqused_q must be between 0 and the sequence's rows in cu_seqlens_q",
    Fault.SEQUSED_K: "seqused_k must be between 0 and the sequence's rows in cu_seqlens_k",
    Fault.CACHE_SEQLENS: "cache_seqlens must be between 0 and the cache's length, less the new keys",
    Fault.CACHE_LEFTPAD: "cache_leftpad must be between 0 and cache_seqlens",
    Fault.CACHE_BATCH_IDX: "cache_batch_idx must name a row of the cache, or of page_table",
    Fault.PAGE_TABLE: "page_table must name a page of the cache for each key that is seen or appended",
    Fault.ROTARY: "rotary_seqlens, or else cache_seqlens, must leave each new token one of the rows of rotary_cos",
    Fault.MASK_SIZE: "attn_mask and bias must be as large as the longest sequence",
    Fault.DESCALE: "q_descale, k_descale and v_descale must be finite and not negative",
    Fault.SCHEDULE: "scheduler_metadata must come from get_scheduler_metadata",
    Fault.INDEX: "an index into a table that the scores read must be within its bounds",
    Fault.CU_SEQLENS: "cu_seqlens must stay within the whole sequence, and never fall",
    Fault.REPORTED: "cache_seqlens, cache_batch_idx, page_table and rotary_cos must have a place for each new token",
}
AFTERMATH = "An earlier call on the GPU broke this rule, and gave NaN for the rows concerned, in sequence"

# By the kind of device, with a view that is quicker to read.
_words: dict[str, tuple[Tensor, ctypes.c_int32]] = {}


def fault_word(device_type: str) -> Tensor:
    """Pinned, so that every GPU can write it, and never freed, since CUDA graphs keep its address."""
    if device_type not in _words:
        with torch.inference_mode(False):
            word = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=device_type == "cuda")
        _words.setdefault(device_type, (word, ctypes.c_int32.from_address(word.data_ptr())))
    return _words[device_type][0]


def raise_reported(device: torch.device) -> None:
    """Raises, once, what a kernel on such a device has found."""
    for device_type, (_, word) in tuple(_words.items()):
        if (found := word.value) and device_type == device.type:  # in this order, since a device's type is slow to get
            word.value = 0
            sequence, fault = divmod(found % 2**32, 1 << FAULT_BITS)
            kind = IndexError if fault == Fault.INDEX else ValueError
            raise kind(f"{RULES[Fault(fault)]}. {AFTERMATH} {sequence}.")


def report(faults: Tensor) -> None:
    """As a kernel does, in torch's ops. `faults` has a `Fault` or 0 for each sequence."""
    if faults.numel() == 0 or faults.is_meta:
        return
    word = fault_word(faults.device.type)
    if faults.is_cuda:
        layout = {"shape": (2,), "typestr": "<i4", "data": (word.data_ptr(), False), "version": 2}
        word = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=layout))
    is_new = (faults != 0) & (faults != Fault.REPORTED)
    found = ((faults + (torch.arange(len(faults), device=faults.device) << FAULT_BITS)) * is_new).amax().to(word)
    # Without a fault, the write goes to a spare word, which leaves an earlier fault in place.
    word.index_copy_(0, (found == 0).long()[None], found[None])
