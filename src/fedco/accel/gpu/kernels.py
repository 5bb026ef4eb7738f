"""Triton kernels for BatchNorm in training mode and the clamp after it, over rows × channels.

Each direction takes two launches on one grid of (parts of the rows, blocks of channels). The first leaves each part's
sums, and every program of the second adds them up in one order, so results repeat exactly.
"""

import triton
import triton.language as tl

PARTS = tl.constexpr(64)
ROWS = tl.constexpr(64)
CHANNELS = tl.constexpr(32)


@triton.jit
def _channels(width):
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    return channel, channel < width


@triton.jit
def _tile(start, rows, width, channel):
    row = start + tl.arange(0, ROWS)
    return row[:, None] * width + channel[None, :], (row < rows)[:, None] & (channel < width)[None, :]


@triton.jit
def _leave(sums, width, channel, first, second):
    at = sums + tl.program_id(0) * 2 * width + channel
    tl.store(at, tl.sum(first, 0), channel < width)
    tl.store(at + width, tl.sum(second, 0), channel < width)


@triton.jit
def _gather(sums, width, channel):
    part = tl.arange(0, PARTS)[:, None]
    at, there = sums + part * 2 * width + channel[None, :], (part < tl.num_programs(0)) & (channel < width)[None, :]
    return tl.sum(tl.load(at, there, 0.0), 0), tl.sum(tl.load(at + width, there, 0.0), 0)


@triton.jit
def _standardised(x, at, inside, mean, precision):
    return (tl.load(x + at, inside, 0.0).to(tl.float32) - mean[None, :]) * precision[None, :]


@triton.jit
def _passed(dy, at, inside, unit, gain, shift, low, high):
    """The gradient that the clamp lets through."""
    z = unit * gain[None, :] + shift[None, :]
    return tl.where((z > low) & (z < high), tl.load(dy + at, inside, 0.0).to(tl.float32), 0.0)


@triton.jit
def _layer(weight, bias, means, variances, channel, real, eps):
    precision = 1 / tl.sqrt(tl.load(variances + channel, real, 1.0) + eps)
    gain, shift = tl.load(weight + channel, real, 0.0), tl.load(bias + channel, real, 0.0)
    return gain, shift, tl.load(means + channel, real, 0.0), precision


@triton.jit(do_not_specialize=["rows"])
def measure(x, sums, rows, width):
    """Sums of x and x², both less the first row, so that a large mean costs the variance no digits."""
    channel, real = _channels(width)
    origin = tl.load(x + channel, real, 0.0).to(tl.float32)
    first, second = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        at, inside = _tile(start, rows, width, channel)
        gap = tl.where(inside, tl.load(x + at, inside, 0.0).to(tl.float32) - origin[None, :], 0.0)
        first += gap
        second += gap * gap
    _leave(sums, width, channel, first, second)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["weight", "bias"])
def normalise(
    x, y, sums, weight, bias, means, variances, running_mean, running_var, count, rows, width, eps, momentum, low, high
):
    channel, real = _channels(width)
    first, second = _gather(sums, width, channel)
    gap = first / rows
    mean, variance = tl.load(x + channel, real, 0.0).to(tl.float32) + gap, tl.abs(second / rows - gap * gap)
    if tl.program_id(0) == 0:
        tl.store(means + channel, mean, real)
        tl.store(variances + channel, variance, real)
        old_mean, old_variance = tl.load(running_mean + channel, real), tl.load(running_var + channel, real)
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean), real)
        tl.store(running_var + channel, old_variance + momentum * (variance * rows / (rows - 1) - old_variance), real)
        if tl.program_id(1) == 0:
            tl.store(count, tl.load(count) + 1)
    precision = 1 / tl.sqrt(variance + eps)
    gain, shift = tl.load(weight + channel, real, 0.0), tl.load(bias + channel, real, 0.0)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        at, inside = _tile(start, rows, width, channel)
        z = _standardised(x, at, inside, mean, precision) * gain[None, :] + shift[None, :]
        tl.store(y + at, tl.where(z < low, low, tl.where(z > high, high, z)), inside)  # written so that NaN stays


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["weight", "bias"])
def measure_gradient(x, dy, sums, weight, bias, means, variances, rows, width, eps, low, high):
    channel, real = _channels(width)
    gain, shift, mean, precision = _layer(weight, bias, means, variances, channel, real, eps)
    first, second = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        at, inside = _tile(start, rows, width, channel)
        unit = _standardised(x, at, inside, mean, precision)
        dz = _passed(dy, at, inside, unit, gain, shift, low, high)
        first += dz
        second += dz * unit
    _leave(sums, width, channel, first, second)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["weight", "bias", "dmeans", "dvariances"])
def spread_gradient(
    x, dy, dx, sums, weight, bias, means, variances, dweight, dbias, dmeans, dvariances, rows, width, eps, low, high
):
    """`dmeans` and `dvariances` are a loss's gradients for the batch's statistics, or None."""
    channel, real = _channels(width)
    gain, shift, mean, precision = _layer(weight, bias, means, variances, channel, real, eps)
    first, second = _gather(sums, width, channel)
    if tl.program_id(0) == 0:
        tl.store(dbias + channel, first, real)
        tl.store(dweight + channel, second, real)
    scale = gain * precision
    constant, slope = -scale * first / rows, -scale * second / rows
    if dmeans is not None:
        constant += tl.load(dmeans + channel, real, 0.0) / rows
    if dvariances is not None:
        slope += 2 * tl.load(dvariances + channel, real, 0.0) / (precision * rows)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        at, inside = _tile(start, rows, width, channel)
        unit = _standardised(x, at, inside, mean, precision)
        dz = _passed(dy, at, inside, unit, gain, shift, low, high)
        tl.store(dx + at, dz * scale[None, :] + unit * slope[None, :] + constant[None, :], inside)
