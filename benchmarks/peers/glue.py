"""Small Triton kernels that make a served block of a peer's GEMMs: router, sort, rows and sum."""

import torch
import triton
import triton.language as tl

from benchmarks.peers import E4M3_MAX


@triton.jit
def _follow_previous_kernel():
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _top_k(logits, ids, gates, experts: tl.constexpr, k: tl.constexpr, span: tl.constexpr):
    _follow_previous_kernel()
    token, index = tl.program_id(0), tl.arange(0, span)
    left = tl.load(logits + token * experts + index, index < experts, -float("inf"))
    powers, rank = tl.exp(left - tl.max(left, 0)), tl.full([span], k, tl.int32)
    for place in tl.static_range(k):
        is_best = index == tl.argmax(left, 0)
        rank, left = tl.where(is_best, place, rank), tl.where(is_best, -float("inf"), left)
    total = tl.sum(tl.where(rank < k, powers, 0.0), 0)
    tl.store(ids + token * k + rank, index, rank < k)
    tl.store(gates + token * k + rank, powers / total, rank < k)


def route(x: torch.Tensor, router: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `k` best experts, and the softmax of their logits."""
    logits, experts = torch.mm(x, router, out_dtype=torch.float32), router.shape[1]
    ids, gates = (logits.new_empty(len(x), k, dtype=t) for t in (torch.int32, torch.float32))
    span = triton.next_power_of_2(experts)
    _top_k[(len(x),)](logits, ids, gates, experts, k, span, num_warps=1, launch_pdl=True)
    return ids, gates


@triton.jit
def _sort(ids, choices, owners, starts, count, multiple, experts: tl.constexpr, span: tl.constexpr):
    _follow_previous_kernel()
    expert, index, every = tl.program_id(0), tl.arange(0, span), tl.arange(0, experts)
    chosen = tl.load(ids + index, index < count, -1)
    sizes = tl.histogram(tl.maximum(chosen, 0), experts, mask=index < count)
    padded = tl.cdiv(sizes, multiple) * multiple
    start = tl.sum(tl.where(every < expert, padded, 0), 0)
    size = tl.sum(tl.where(every == expert, sizes, 0), 0)
    end = start + tl.cdiv(size, multiple) * multiple
    is_own = chosen == expert
    tl.store(choices + start + tl.cumsum(is_own.to(tl.int32), 0) - 1, index, is_own)
    tl.store(choices + start + size + index, count, start + size + index < end)
    tl.store(owners + start // multiple + index, expert, index < (end - start) // multiple)
    tl.store(starts + expert, start)
    tl.store(starts + expert + 1, end)


def sort(ids: torch.Tensor, experts: int, multiple: int) -> tuple[torch.Tensor, ...]:
    """The choices by expert, the expert of each `multiple` of them, and where each expert starts.

    Each expert's choices are padded to that multiple with the number of choices.
    """
    count = ids.numel()
    blocks = min(count, count // multiple + experts)
    bins = triton.next_power_of_2(experts)
    choices, owners, starts = (ids.new_empty(n) for n in (blocks * multiple, blocks, experts + 1))
    span = triton.next_power_of_2(max(count, multiple, 32))
    warps = min(max(span // 512, 1), 32)
    _sort[(experts,)](
        ids, choices, owners, starts, count, multiple, bins, span, num_warps=warps, launch_pdl=True
    )
    return choices, owners, starts


@triton.jit
def _rows(
    source,
    target,
    scales,
    choices,
    row_of_choice,
    k: tl.constexpr,
    width: tl.constexpr,
    activates: tl.constexpr,
    largest: tl.constexpr,
    span: tl.constexpr,
):
    _follow_previous_kernel()
    row, index = tl.program_id(0), tl.program_id(1) * span + tl.arange(0, span)
    first = row * width * (2 if activates else 1)
    if choices is not None:
        choice = tl.load(choices + row)
        tl.store(row_of_choice + choice, row)
        first = choice // k * width
    values = tl.load(source + first + index, index < width, 0.0).to(tl.float32)
    if activates:
        up = tl.load(source + first + width + index, index < width, 0.0).to(tl.float32)
        gate = tl.minimum(values, 7.0)
        values = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0) + 1)
    if scales is not None:
        scale = tl.max(tl.abs(values), 0) / largest + 1e-30
        tl.store(scales + row, scale)
        values *= 1 / scale
    tl.store(target + row * width + index, values.to(target.dtype.element_ty), index < width)


def rows(
    source: torch.Tensor,
    fp8: bool,
    activates: bool = False,
    order: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A GEMM's rows, and with `fp8` one scale for each.

    `activates` applies gpt-oss's SwiGLU. `order` is the sorted choices, by which it gathers, and an
    array that gets each choice's row.
    """
    if not (fp8 or activates or order):
        return source, None
    count, width = len(order[0] if order else source), source.shape[1] // (1 + activates)
    target = source.new_empty(count, width, dtype=torch.float8_e4m3fn if fp8 else source.dtype)
    scales = source.new_empty(count, 1, dtype=torch.float32) if fp8 else None
    span = triton.next_power_of_2(width) if fp8 else 1024
    arrays = source, target, scales, *(order or (None, None))
    sizes = count // len(source), width, activates, E4M3_MAX, span
    _rows[count, triton.cdiv(width, span)](*arrays, *sizes, num_warps=8, launch_pdl=True)
    return target, scales


@triton.jit
def _combine(
    products, row_of_choice, gates, y, k: tl.constexpr, width: tl.constexpr, span: tl.constexpr
):
    _follow_previous_kernel()
    token, index = tl.program_id(0), tl.program_id(1) * span + tl.arange(0, span)
    total = tl.zeros([span], tl.float32)
    for place in tl.static_range(k):
        choice = token * k + place
        row = choice if row_of_choice is None else tl.load(row_of_choice + choice)
        product = tl.load(products + row * width + index, index < width, 0.0)
        total += tl.load(gates + choice) * product.to(tl.float32)
    tl.store(y + token * width + index, total.to(y.dtype.element_ty), index < width)


def combine(
    products: torch.Tensor, gates: torch.Tensor, row_of_choice: torch.Tensor | None
) -> torch.Tensor:
    """Each token's rows, times its gates. Without `row_of_choice`, choice i has row i."""
    (tokens, k), width = gates.shape, products.shape[1]
    y = products.new_empty(tokens, width)
    _combine[tokens, triton.cdiv(width, 512)](
        products, row_of_choice, gates, y, k, width, 512, num_warps=2, launch_pdl=True
    )
    return y
