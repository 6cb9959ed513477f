"""The "triton-grid" backend: linear time, through the factors in `panels`.

Tokens are summed into a small state on the nodes, and each token reads its result from the state.
Without causality it reads the whole sequence's state, less its own term. With causality it reads
the state of the chunks before (or, for some gradients, after) its own, and the all-pairs kernel
computes the pairs inside a chunk.

When there are too few heads to fill the GPU, a sequence is split into parts, and a first kernel
saves each part's state on the typical windows. Any other state is summed where it is needed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lookthem.ops.ratio.triton.launch import Pass
from lookthem.ops.ratio.triton.pairs import launch_pairs
from lookthem.ops.ratio.triton.panels import (
    FIRST_TYPICAL_OCTAVE,
    MAX_WINDOWS,
    OCTAVE_BIAS,
    TYPICAL_OCTAVE_COUNT,
    compute_window_bits,
)
from lookthem.ops.ratio.triton.states import (
    BOTH,
    KEYS,
    QUERIES,
    STATE_SIZE,
    add_states,
    compute_chunk_state,
    create_zero_state,
    load_state,
    read_gradients,
    read_outputs,
    store_state,
)
from lookthem.ops.ratio.triton.tokens import (
    Head,
    load_tokens,
    locate_head,
    store_coefficient_gradients,
    store_values,
)
from lookthem.ops.triton.launch import count_blocks, define_kernel
from lookthem.ops.triton.tiles import Tile, Tiles

OCTAVES_PER_PANEL = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 4}
CHUNK_SIZE = 64
TARGET_PROGRAM_COUNT = 256
MAX_PARTS = tl.constexpr(64)
MIN_CHUNKS_PER_PART = 4


@triton.jit
def _combine_bits(left: Tile, right: Tile) -> Tile:
    return left | right


@triton.jit
def _find_windows(head: Head, low: Tile, high: Tile, OCTAVES: tl.constexpr) -> Tile:
    """A bit for each window that tokens `low` to `high` use."""
    bits = tl.zeros([512], tl.int32)
    for start in range(low, high, 512):
        bits |= compute_window_bits(load_tokens(head, start, 512, False).d, OCTAVES)
    return tl.reduce(bits, 0, _combine_bits)


@triton.jit
def _compute_range_state(
    x: Tile, grad: Tile, head: Head, low: Tile, high: Tile, window: Tile, OCTAVES: tl.constexpr,
    CHUNK: tl.constexpr, CAUSAL: tl.constexpr,
) -> Tiles:  # fmt: skip
    """The state of tokens `low` to `high`."""
    state = create_zero_state(head.channels.shape[0], CHUNK, grad is not None)
    for start in range(low, high, CHUNK):
        tokens = load_tokens(head, start, CHUNK, CAUSAL)
        state = add_states(state, compute_chunk_state(x, grad, head, tokens, window, OCTAVES))
    return state


@triton.jit
def _compute_program_index(head: Head, part_count: Tile, part: Tile) -> Tile:
    """The index of the program that owns a given part of this program's head."""
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    own_part = tl.program_id(0) // head.head_count % part_count
    return (program + (part - own_part) * head.head_count).to(tl.int64)


@define_kernel
def save_states_kernel(
    x: Tile, grad: Tile, coefficients: Tile, token_counts: Tile, result: Tile,
    grad_coefficients: Tile, batch_size: Tile, length: Tile, part_count: Tile, part_length: Tile,
    saved_states: Tile, saved_windows: Tile, HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr, CAUSAL: tl.constexpr, OCTAVES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head, part = locate_head(
        coefficients, token_counts, length, HEAD_COUNT, HEAD_DIM, part_count, CHANNEL_BLOCK
    )
    low, high = part * part_length, tl.minimum((part + 1) * part_length, length)
    program, saved_index = _compute_program_index(head, part_count, part), tl.program_id(2)
    if saved_index == 0:
        tl.store(saved_windows + program, _find_windows(head, low, high, OCTAVES))
    window = FIRST_TYPICAL_OCTAVE // (8 * OCTAVES) + saved_index
    state = _compute_range_state(x, grad, head, low, high, window, OCTAVES, CHUNK, CAUSAL)
    store_state(saved_states, program * tl.num_programs(2) + saved_index, state)


@define_kernel
def read_states_kernel(
    x: Tile, grad: Tile, coefficients: Tile, token_counts: Tile, result: Tile,
    grad_coefficients: Tile, batch_size: Tile, length: Tile, part_count: Tile, part_length: Tile,
    saved_states: Tile, saved_windows: Tile, HEAD_COUNT: tl.constexpr, HEAD_DIM: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr, ROLE: tl.constexpr, OCTAVES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """`saved_states` and `saved_windows` are None when the sequence is in one part."""
    CAUSAL: tl.constexpr = ROLE != BOTH
    SAVED_COUNT: tl.constexpr = TYPICAL_OCTAVE_COUNT // (8 * OCTAVES)
    head, part = locate_head(
        coefficients, token_counts, length, HEAD_COUNT, HEAD_DIM, part_count, CHANNEL_BLOCK
    )
    low, high = part * part_length, tl.minimum((part + 1) * part_length, length)
    chunk_count = tl.cdiv(high - low, CHUNK)
    first_part = part + 1 if ROLE == KEYS else 0
    end_part = part if ROLE == QUERIES else part_count

    if saved_states is None:
        windows = _find_windows(head, 0, length, OCTAVES)
    else:
        parts = tl.arange(0, MAX_PARTS)
        programs = _compute_program_index(head, part_count, parts)
        bits = tl.load(saved_windows + programs, parts < part_count, 0)
        windows = tl.reduce(bits, 0, _combine_bits)
    # The window of d = 1 always runs and takes the c terms, so later tokens can't reorder a sum.
    MAIN_WINDOW: tl.constexpr = OCTAVE_BIAS // (8 * OCTAVES)
    windows |= compute_window_bits(tl.full([], 1, tl.float32), OCTAVES)

    for window in tl.range(MAX_WINDOWS, disable_licm=True):
        if (windows >> window) & 1:
            saved_index = window - FIRST_TYPICAL_OCTAVE // (8 * OCTAVES)
            start, end = first_part * part_length, tl.minimum(end_part * part_length, length)
            if saved_states is not None:
                is_saved = (saved_index >= 0) & (saved_index < SAVED_COUNT)
                end = tl.where(is_saved, 0, end)
            state = _compute_range_state(x, grad, head, start, end, window, OCTAVES, CHUNK, CAUSAL)
            if saved_states is not None:
                for other in range(first_part, tl.where(is_saved, end_part, 0)):
                    slot = _compute_program_index(head, part_count, other) * SAVED_COUNT
                    state = add_states(state, load_state(saved_states, slot + saved_index, state))

            accumulate = CAUSAL or (windows & ((1 << window) - 1)) != 0
            is_main = window == MAIN_WINDOW
            for step in range(chunk_count):
                chunk = chunk_count - 1 - step if ROLE == KEYS else step
                tokens = load_tokens(head, low + chunk * CHUNK, CHUNK, CAUSAL)
                if grad is None:
                    values = read_outputs(x, head, tokens, state, window, is_main, OCTAVES, ROLE)
                else:
                    values, gradients = read_gradients(
                        x, grad, head, tokens, state, window, is_main, OCTAVES, ROLE
                    )
                    store_coefficient_gradients(
                        grad_coefficients, head, tokens, gradients, batch_size, accumulate
                    )
                store_values(result, head, tokens, values, accumulate)
                if CAUSAL:
                    update = compute_chunk_state(x, grad, head, tokens, window, OCTAVES)
                    state = add_states(state, update)
            tl.debug_barrier()  # the next window reads these results


def _launch_kernels(call: Pass, *causal_roles: tl.constexpr) -> None:
    chunk_count = count_blocks(call.length, CHUNK_SIZE)
    if call.causal or chunk_count == 1:
        launch_pairs(call, CHUNK_SIZE)
    if chunk_count == 1:
        return
    program_count = call.batch_size * call.head_count * call.block_count
    limit = min(MAX_PARTS.value, chunk_count // MIN_CHUNKS_PER_PART)
    part_count = max(1, min(TARGET_PROGRAM_COUNT // program_count, limit))
    part_length = count_blocks(chunk_count, part_count) * CHUNK_SIZE
    part_count = count_blocks(call.length, part_length)
    octaves = OCTAVES_PER_PANEL[call.x.dtype]
    options = {"OCTAVES": octaves, "CHUNK": CHUNK_SIZE, "num_stages": 2}
    saved: tuple[Tensor | None, ...] = None, None
    if part_count > 1:
        saved_count = TYPICAL_OCTAVE_COUNT.value // (8 * octaves)
        windows = call.x.new_empty(program_count * part_count, dtype=torch.int32)
        size = windows.numel() * saved_count * STATE_SIZE.value
        saved = call.x.new_empty(size, dtype=torch.float32), windows
        call.launch(
            save_states_kernel, part_count, part_length, *saved, depth=saved_count,
            CAUSAL=call.causal, **options,
        )  # fmt: skip
    for role in causal_roles if call.causal else [BOTH]:
        call.launch(read_states_kernel, part_count, part_length, *saved, ROLE=role.value, **options)


def forward(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    call = Pass(None, x, coefficients, mask, causal)
    _launch_kernels(call, QUERIES)
    return call.result


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    call = Pass(grad, x, coefficients, mask, causal)
    _launch_kernels(call, QUERIES, KEYS)
    return call.collect_gradients()
