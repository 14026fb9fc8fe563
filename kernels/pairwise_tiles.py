"""The Triton kernels of the pairwise losses. A program owns a block of rows and sweeps all columns: no atomics.

Unit vectors lie in [-1, 1], where float16 is as exact as TF32 and twice as fast, so every input is multiplied in
float16 and accumulated in float32. Scores are in bits, for the hardware's `exp2`. The kernels share two buffers:

    units       (sides, N, ROW) float16: the student's unit rows, then the teacher's, padded with zeros to WIDTH.
                If ROW is 2 WIDTH, each row is followed by what its rounding lost.
    statistics  (4, directions, N) float32, in the planes named below. Only DIAGONAL has a second direction.
"""

import math

import triton
import triton.language as tl

from .operators import NORM_FLOOR
from .pairwise import Target

SAME_LABEL = tl.constexpr(Target.SAME_LABEL.value)
TEACHER_SOFTMAX = tl.constexpr(Target.TEACHER_SOFTMAX.value)
DIAGONAL = tl.constexpr(Target.DIAGONAL.value)

LOSS = tl.constexpr(0)
LSE = tl.constexpr(1)  # infinite in a row that adds nothing, which makes its probabilities 0
TARGET_NORM = tl.constexpr(2)  # 1 / partners, or the teacher's log-sum-exp
INVERSE_NORM = tl.constexpr(3)

WIDEST_TILE = tl.constexpr(256)
MASKED = tl.constexpr(-1e9)  # a cosine that no softmax notices; finite, so that 0 times it is 0
LIFT_BITS = tl.constexpr(14)  # weights near 1 / N would be subnormal in float16
LIFT = tl.constexpr(2.0**LIFT_BITS.value)
LN_2 = tl.constexpr(math.log(2))
FLOOR = tl.constexpr(NORM_FLOOR)


@triton.jit
def _store_units(
    x: tl.tensor, row_stride: tl.tensor, units: tl.tensor, rows: tl.tensor, count: tl.tensor, width: tl.tensor,
    WIDTH: tl.constexpr, ROW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    STEP: tl.constexpr = min(WIDTH, WIDEST_TILE)
    lanes = tl.arange(0, STEP)[None, :]
    present = rows[:, None] < count
    source = x + rows[:, None].to(tl.int64) * row_stride + lanes
    squares = tl.zeros(rows.shape, tl.float32)
    for start in range(0, WIDTH, STEP):
        values = tl.load(source + start, present & (start + lanes < width), 0.0).to(tl.float32)
        squares += tl.sum(values * values, 1)
    norm = tl.sqrt(squares)
    for start in range(0, WIDTH, STEP):
        values = tl.load(source + start, present & (start + lanes < width), 0.0).to(tl.float32)
        values = values / tl.maximum(norm, FLOOR)[:, None]
        rounded = values.to(tl.float16)
        destination = units + rows[:, None] * ROW + start + lanes
        tl.store(destination, rounded, present)
        if ROW > WIDTH:
            tl.store(destination + WIDTH, (values - rounded.to(tl.float32)).to(tl.float16), present)
    return norm


@triton.jit
def normalise_rows(
    student: tl.tensor, student_stride: tl.tensor, teacher: tl.tensor, teacher_stride: tl.tensor, units: tl.tensor,
    statistics: tl.tensor, count: tl.tensor, width: tl.tensor, zero_row_scale: tl.tensor,
    WIDTH: tl.constexpr, ROW: tl.constexpr, ROWS: tl.constexpr, TARGET: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    norm = _store_units(student, student_stride, units, rows, count, width, WIDTH, ROW)
    inverse_norm = tl.where(norm == 0, zero_row_scale, 1 / tl.maximum(norm, FLOOR))
    tl.store(statistics + _plane(INVERSE_NORM, count, TARGET) + rows, inverse_norm, rows < count)
    if TARGET != SAME_LABEL:
        _store_units(teacher, teacher_stride, units + count * ROW, rows, count, width, WIDTH, ROW)


@triton.jit
def _plane(PLANE: tl.constexpr, count: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    return count * (PLANE * (2 if TARGET == DIAGONAL else 1))


@triton.jit
def _tile(units: tl.tensor, rows: tl.tensor, present: tl.tensor, ROW: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    return tl.load(units + rows[:, None] * ROW + tl.arange(0, LANES)[None, :], present[:, None], 0.0)


@triton.jit
def _cosines(
    queries: tl.tensor, keys: tl.tensor, rows: tl.tensor, owned: tl.tensor, columns: tl.tensor, present: tl.tensor,
    WIDTH: tl.constexpr, ROW: tl.constexpr, EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if WIDTH <= WIDEST_TILE and not EXACT:  # the compiler hoists the queries' load out of the caller's sweep
        cosines = tl.dot(_tile(queries, rows, owned, ROW, WIDTH), _tile(keys, columns, present, ROW, WIDTH).T)
    else:
        STEP: tl.constexpr = min(WIDTH, 32 if EXACT else 64)
        cosines = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
        for start in range(0, WIDTH, STEP):
            query = _tile(queries + start, rows, owned, ROW, STEP)
            key = _tile(keys + start, columns, present, ROW, STEP).T
            cosines = tl.dot(query, key, cosines)
            if EXACT:
                cosines = tl.dot(_tile(queries + WIDTH + start, rows, owned, ROW, STEP), key, cosines)
                cosines = tl.dot(query, _tile(keys + WIDTH + start, columns, present, ROW, STEP).T, cosines)
    return cosines


@triton.jit
def _plan_sweep(
    top: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EDGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sweep is two loops: over the inner tiles, and over the few EDGE tiles, which alone need masks.

    The edge tiles are those on the diagonal, and a last one that is not full. Either loop takes `steps` tiles from
    `start` on, leaving out `gap` tiles before the step `jump`.
    """
    full = count // COLUMNS
    diagonal = tl.minimum(top // COLUMNS, full)
    crossed = tl.minimum(tl.cdiv(top + ROWS, COLUMNS), full) - diagonal
    if EDGE:
        start, steps, jump, gap = diagonal, crossed + tl.cdiv(count, COLUMNS) - full, crossed, full - diagonal - crossed
    else:
        start, steps, jump, gap = diagonal * 0, full - crossed, diagonal, crossed
    return start, steps, jump, gap


@triton.jit
def _columns(tile: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr, EDGE: tl.constexpr) -> tuple[tl.tensor, ...]:
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)
    return columns, columns < count if EDGE else tl.full((COLUMNS,), True, tl.int1)


@triton.jit
def _is_pair(rows: tl.tensor, columns: tl.tensor, present: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    pair = present[None, :]
    if TARGET != DIAGONAL:
        pair = pair & (rows[:, None] != columns[None, :])
    return pair


@triton.jit
def _softmax_step(cosines: tl.tensor, scale: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An online softmax's terms, the factor that rescales its earlier sums, and its new peak."""
    new_peak = tl.maximum(peak, tl.max(cosines, 1) * scale)
    return tl.exp2(cosines * scale - new_peak[:, None]), tl.exp2(peak - new_peak), new_peak


@triton.jit(do_not_specialize=["first", "last"])
def sweep_statistics(
    units: tl.tensor, statistics: tl.tensor, labels: tl.tensor, anchors: tl.tensor,
    first: tl.tensor, last: tl.tensor, count: tl.tensor, scale: tl.tensor, teacher_scale: tl.tensor,
    TARGET: tl.constexpr, WIDTH: tl.constexpr, ROW: tl.constexpr, EXACT: tl.constexpr, EXACT_TEACHER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    top = first + tl.program_id(0) * ROWS
    rows = top + tl.arange(0, ROWS)
    owned = rows < last
    teacher = units + count * ROW
    queries, keys = units, units
    if TARGET == DIAGONAL:  # the softmaxes along the columns are those along the rows, with the sides swapped
        direction = tl.program_id(1)
        queries, keys = units + direction * count * ROW, teacher - direction * count * ROW
        statistics += direction * count
    if TARGET == SAME_LABEL:
        row_labels = tl.load(labels + rows, owned)

    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    teacher_peak = peak
    total = tl.zeros((ROWS,), tl.float32)
    target_total = total
    target_cosine = total
    for EDGE in tl.static_range(2):
        start, steps, jump, gap = _plan_sweep(top, count, ROWS, COLUMNS, EDGE)
        for step in tl.range(steps, num_stages=1 if EDGE else None):
            columns, present = _columns(start + step + tl.where(step < jump, 0, gap), count, COLUMNS, EDGE)
            cosines = _cosines(queries, keys, rows, owned, columns, present, WIDTH, ROW, EXACT)
            if EDGE:
                cosines = tl.where(_is_pair(rows, columns, present, TARGET), cosines, MASKED)
            terms, decay, peak = _softmax_step(cosines, scale, peak)
            total = total * decay + tl.sum(terms, 1)

            if TARGET == SAME_LABEL:
                partner = row_labels[:, None] == tl.load(labels + columns, present)[None, :]
                # In inner tiles too: tied to the cosines, the count keeps their layout and its sum stays in a warp.
                targets = tl.where(partner & (cosines != MASKED), 1.0, 0.0)
                target_total += tl.sum(targets, 1)
                target_cosine += tl.sum(targets * cosines, 1)
            elif TARGET == TEACHER_SOFTMAX:
                taught = _cosines(teacher, teacher, rows, owned, columns, present, WIDTH, ROW, EXACT_TEACHER)
                if EDGE:
                    taught = tl.where(_is_pair(rows, columns, present, TARGET), taught, MASKED)
                targets, decay, teacher_peak = _softmax_step(taught, teacher_scale, teacher_peak)
                target_total = target_total * decay + tl.sum(targets, 1)
                target_cosine = target_cosine * decay + tl.sum(targets * cosines, 1)
            elif EDGE:
                target_cosine += tl.sum(tl.where(rows[:, None] == columns[None, :], cosines, 0.0), 1)

    active = owned
    target_norms = statistics + _plane(TARGET_NORM, count, TARGET) + rows
    if TARGET == SAME_LABEL:
        active = target_total > 0
        if anchors is not None:
            active = active & tl.load(anchors + rows, owned, 0)
        tl.store(target_norms, tl.where(active, 1 / tl.maximum(target_total, 1.0), 0.0), owned)
    if TARGET == TEACHER_SOFTMAX:
        active = active & (count > 1)
        tl.store(target_norms, teacher_peak + tl.log2(target_total), owned)
    if TARGET != DIAGONAL:
        target_cosine = target_cosine / tl.maximum(target_total, 1.0)
    loss = (peak - target_cosine * scale + tl.log2(total)) * LN_2
    tl.store(statistics + _plane(LOSS, count, TARGET) + rows, tl.where(active, loss, 0.0), owned)
    lse = tl.where(active, peak + tl.log2(total), float("inf"))
    tl.store(statistics + _plane(LSE, count, TARGET) + rows, lse, owned)


@triton.jit
def _both_ways(scores: tl.tensor, row_lse: tl.tensor, column_lse: tl.tensor) -> tl.tensor:
    """LIFT (P_ij + P_ji)."""
    return tl.exp2(scores - (row_lse - LIFT_BITS)[:, None]) + tl.exp2(scores - (column_lse - LIFT_BITS)[None, :])


@triton.jit(do_not_specialize=["first", "last"])
def sweep_gradient(
    units: tl.tensor, statistics: tl.tensor, labels: tl.tensor, gradient: tl.tensor, width: tl.tensor,
    gradient_scale: tl.tensor,
    first: tl.tensor, last: tl.tensor, count: tl.tensor, scale: tl.tensor, teacher_scale: tl.tensor,
    TARGET: tl.constexpr, WIDTH: tl.constexpr, ROW: tl.constexpr, EXACT: tl.constexpr, EXACT_TEACHER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Rows wider than WIDEST_TILE are shared out along the grid's second axis."""
    LANES: tl.constexpr = min(WIDTH, WIDEST_TILE)
    first_lane = tl.program_id(1) * LANES if WIDTH > LANES else 0
    top = first + tl.program_id(0) * ROWS
    rows = top + tl.arange(0, ROWS)
    owned = rows < last
    teacher = units + count * ROW
    keys = teacher if TARGET == DIAGONAL else units
    lse = statistics + _plane(LSE, count, TARGET)
    column_lse = lse + count if TARGET == DIAGONAL else lse
    target_norms = statistics + _plane(TARGET_NORM, count, TARGET)
    row_lse = tl.load(lse + rows, owned, float("inf"))
    if TARGET != DIAGONAL:
        row_norms = tl.load(target_norms + rows, owned, 0.0)
    if TARGET == SAME_LABEL:
        row_labels = tl.load(labels + rows, owned)

    total = tl.zeros((ROWS, LANES), tl.float32)
    radial = tl.zeros((ROWS,), tl.float32)  # the total's component along the row, which the normalisation removes
    for EDGE in tl.static_range(2):
        start, steps, jump, gap = _plan_sweep(top, count, ROWS, COLUMNS, EDGE)
        for step in tl.range(steps, num_stages=1 if EDGE else None):
            columns, present = _columns(start + step + tl.where(step < jump, 0, gap), count, COLUMNS, EDGE)
            cosines = _cosines(units, keys, rows, owned, columns, present, WIDTH, ROW, EXACT)
            weights = _both_ways(cosines * scale, row_lse, tl.load(column_lse + columns, present, 0.0))
            if TARGET == SAME_LABEL:
                partner = row_labels[:, None] == tl.load(labels + columns, present)[None, :]
                shares = row_norms[:, None] + tl.load(target_norms + columns, present, 0.0)[None, :]
                weights -= tl.where(partner, shares, 0.0) * LIFT
            elif TARGET == TEACHER_SOFTMAX:
                taught = _cosines(teacher, teacher, rows, owned, columns, present, WIDTH, ROW, EXACT_TEACHER)
                weights -= _both_ways(taught * teacher_scale, row_norms, tl.load(target_norms + columns, present, 0.0))
            elif EDGE:
                weights -= tl.where(rows[:, None] == columns[None, :], 2 * LIFT, 0.0)
            if EDGE:
                weights = tl.where(_is_pair(rows, columns, present, TARGET), weights, 0.0)

            weights = weights.to(tl.float16)
            total = tl.dot(weights, _tile(keys + first_lane, columns, present, ROW, LANES), total)
            if EXACT:
                total = tl.dot(weights, _tile(keys + WIDTH + first_lane, columns, present, ROW, LANES), total)
            if WIDTH > LANES:
                radial += tl.sum(weights.to(tl.float32) * cosines, 1)

    unit = _tile(units + first_lane, rows, owned, ROW, LANES).to(tl.float32)
    if EXACT:
        unit += _tile(units + WIDTH + first_lane, rows, owned, ROW, LANES).to(tl.float32)
    if WIDTH == LANES:
        radial = tl.sum(total * unit, 1)
    factor = tl.load(statistics + _plane(INVERSE_NORM, count, TARGET) + rows, owned, 0.0) * (gradient_scale / LIFT)
    lanes = first_lane + tl.arange(0, LANES)[None, :]
    result = (total - unit * radial[:, None]) * factor[:, None]
    tl.store(gradient + (rows - first)[:, None] * width + lanes, result, owned[:, None] & (lanes < width))
