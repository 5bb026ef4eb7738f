"""What happens to each channel before and after a convolution, forwards and backwards.

A layer stores its raw output and that output's moments. Its reader applies BatchNorm, as an `affine` table with the
rows scale, shift, mean and 1/deviation, and then the activation. So neither makes its own pass over memory.
"""

from typing import Any

import numpy as np

from fedco.accel.kernels.matrix import COUNT, F32
from fedco.accel.kernels.simd import (
    LANES,
    accumulate,
    at,
    clamp,
    fma,
    given,
    inside,
    load,
    prefetch,
    shift_to_exponent,
    skip,
    splat,
    store,
    where,
)
from fedco.jit import inlined, kernel, routine

Activation = tuple[float, float, float]
"""Its kind, and the bounds of a clamp."""
Span = tuple[int, int, int]
"""The first channel of a pass, the end of its channels, and how many the tensor has."""
CLAMP, HARD_SWISH, SILU = 0.0, 1.0, 2.0
IDENTITY = CLAMP, -np.inf, np.inf
RUN = 32
"""Pixels that are handled together: a channel's constants stay in registers, and its float32 sums stay short."""
AHEAD = 1024


@inlined
def whole(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inlined
def run(first: int, pixels: int) -> Any:
    return range(first, min(first + RUN, pixels))


@inlined
def upcoming(first: int, pixels: int, c: int, span: Span) -> int:
    """An offset such that prefetching `offset + p · LANES` for each pixel `p` sweeps later memory in order.

    The pass itself jumps about too much for the processor to foresee.
    """
    start, stop, channels = span
    if stop - start < channels:
        return pixels * (channels + c)
    return (first + RUN) * channels + c * RUN - first * LANES + AHEAD


@inlined
def width_of(span: Span) -> int:
    return whole(span[1] - span[0])


@inlined
def _sigmoid(z: Any) -> Any:
    # exp(−z) = 2ⁿ·exp(r). Adding 1.5·2²³ rounds n to a whole number, and leaves n + 127 in the lowest bits.
    power = clamp(z * -1.0, -87.0, 88.0)
    biased = fma(power, 1.4426950408889634, 12583039.0)
    n = biased - 12583039.0
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, power))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return splat(1.0) / fma(series, shift_to_exponent(biased), 1.0)


@inlined
def activate(z: Any, activation: Activation) -> Any:
    kind, low, high = activation
    if kind == CLAMP:
        return clamp(z, low, high)
    return z * (clamp(fma(z, 1 / 6, 0.5), 0.0, 1.0) if kind == HARD_SWISH else _sigmoid(z))


@inlined
def through(gradient: Any, z: Any, activation: Activation) -> Any:
    """The gradient of `z`, from that of its activation."""
    kind, low, high = activation
    if kind == CLAMP:
        return where(inside(z, low, high), gradient, 0.0)
    if kind == HARD_SWISH:
        return where(z <= -3.0, 0.0, where(z >= 3.0, gradient, gradient * fma(z, 1 / 3, 0.5)))
    gate = _sigmoid(z)
    return gradient * gate * fma(z, splat(1.0) - gate, 1.0)


@inlined
def constants(affine: Any, c: int, channels: int) -> tuple[Any, Any, Any]:
    """Scale, shift and mean from channel `c` on."""
    if not given(affine):
        return splat(1.0), splat(0.0), splat(0.0)
    count = channels - c
    return load(affine, c, count), load(affine, channels + c, count), load(affine, 2 * channels + c, count)


@inlined
def moment_terms(moments: Any, dmoments: Any, c: int, channels: int, share: float) -> tuple[Any, Any, Any]:
    """Through the moments, a value y gains the gradient `slope · (y − mean) + level`. `share` is 1/pixels."""
    if not given(dmoments):
        return splat(0.0), splat(0.0), splat(0.0)
    count = channels - c
    return load(dmoments, channels + c, count) * (2 * share), load(moments, c, count), load(dmoments, c, count) * share


@routine
def stage(x: Any, pixels: int, span: Span, affine: Any, activation: Activation, target: Any, places: Any) -> None:
    """Normalise and activate pixels, and lay them out at `places`, which rise.

    Whole vectors are stored, since a part of one is slow. The lanes beyond the last channel are zeros.
    """
    start, stop, channels = span
    for first in range(0, pixels, RUN):
        for c in range(start, stop, LANES):
            count = channels - c
            scale, shift, _ = constants(affine, c, channels)
            ahead = upcoming(first, pixels, c, span)
            for p in run(first, pixels):
                prefetch(x, ahead + p * LANES)
                z = fma(load(x, p * channels + c, count), scale, shift)
                store(target, places[p] + c - start, LANES, activate(z, activation))


@routine
def unstage(gradient: Any, done: int, pixels: int, span: Span, activation: Activation, source: Any) -> None:
    """The reverse of `stage`, for the pixels after the first `done`. Adds to the sums that `norm_gradients` takes."""
    start, stop, channels = span
    x, affine, dx, sums = source
    x, dx = skip(x, done * channels), skip(dx, done * channels)
    width = width_of(span)
    for first in range(0, pixels, RUN):
        for c in range(start, stop, LANES):
            count = channels - c
            scale, shift, mean = constants(affine, c, channels)
            plain = centred = splat(0.0)
            ahead = upcoming(first, pixels, c, span)
            for p in run(first, pixels):
                prefetch(dx, ahead + p * LANES)
                value = load(x, p * channels + c, count)
                dz = through(load(gradient, p * width + c - start, LANES), fma(value, scale, shift), activation)
                store(dx, p * channels + c, count, dz * scale)
                plain += dz
                centred += dz * (value - mean)
            accumulate(sums, c, plain)
            accumulate(sums, whole(channels) + c, centred)


@routine
def finish(raw: Any, done: int, pixels: int, window: int, span: Span, output: Any) -> None:
    """Store the largest of each `window` rows, plus the bias, and add to the sums that `write_moments` takes.

    Sums are taken about pivots, values near the mean, so that the variance does not cancel.
    """
    start, stop, channels = span
    y, choices, bias, pivots, sums = output
    y, choices = skip(y, done * channels), skip(choices, done * whole(channels))
    width = width_of(span)
    for first in range(0, pixels, RUN):
        for c in range(start, stop, LANES):
            count = channels - c
            offset = load(bias, c, count) if given(bias) else splat(0.0)
            pivot = load(pivots, c, LANES)
            plain = squares = splat(0.0)
            ahead = upcoming(first, pixels, c, span)
            for p in run(first, pixels):
                prefetch(y, ahead + p * LANES)
                best = load(raw, p * window * width + c - start, LANES)
                if window > 1:
                    choice = position = splat(0.0)
                    for j in range(1, window):
                        value = load(raw, (p * window + j) * width + c - start, LANES)
                        better = (value > best) | (value != value)
                        position += 1.0
                        best, choice = where(better, value, best), where(better, position, choice)
                    store(choices, p * whole(channels) + c, LANES, choice)
                deviation = store(y, p * channels + c, count, best + offset) - pivot
                plain += deviation
                squares += deviation * deviation
            accumulate(sums, c, plain)
            accumulate(sums, whole(channels) + c, squares)


@routine
def choose_pivots(raw: Any, span: Span, bias: Any, pivots: Any) -> None:
    start, stop, channels = span
    for c in range(start, stop, LANES):
        offset = load(bias, c, channels - c) if given(bias) else splat(0.0)
        store(pivots, c, LANES, load(raw, c - start, channels - c) + offset)


@routine
def unfinish(output: Any, done: int, pixels: int, window: int, span: Span, target: Any, places: Any, sums: Any) -> None:
    """The reverse of `finish`: lay the raw rows' gradients out at `places`, and add the bias's to `sums`."""
    start, stop, channels = span
    dy, y, choices, moments, dmoments, share = output
    dy, y, choices = skip(dy, done * channels), skip(y, done * channels), skip(choices, done * whole(channels))
    for first in range(0, pixels, RUN):
        for c in range(start, stop, LANES):
            count = channels - c
            slope, mean, level = moment_terms(moments, dmoments, c, channels, share)
            total = splat(0.0)
            ahead = upcoming(first, pixels, c, span)
            for p in run(first, pixels):
                prefetch(dy, ahead + p * LANES)
                prefetch(y, ahead + p * LANES)
                value = load(dy, p * channels + c, count)
                if given(dmoments):
                    value += fma(load(y, p * channels + c, count) - mean, slope, level)
                total += value
                if window > 1:
                    choice, position = load(choices, p * whole(channels) + c, LANES), splat(0.0)
                    for j in range(window):
                        store(target, places[p * window + j] + c - start, count, where(choice != position, 0.0, value))
                        position += 1.0
                else:
                    store(target, places[p] + c - start, count, value)
            accumulate(sums, c, total)


@routine
def write_moments(sums: Any, pivots: Any, pixels: int, channels: int, moments: Any) -> None:
    if given(moments):
        for c in range(channels):
            offset = sums[c] / pixels
            variance = sums[whole(channels) + c] / pixels - offset * offset
            moments[c] = pivots[c] + offset
            moments[channels + c] = 0.0 if variance < 0 else variance


@routine
def write_sums(sums: Any, channels: int, target: Any) -> None:
    if given(target):
        for c in range(channels):
            target[c] = sums[c]


@routine
def norm_gradients(sums: Any, affine: Any, channels: int, addresses: tuple[int, int, int]) -> None:
    """Add to the gradient of the moments, and write those of BatchNorm's weight and bias, where each is wanted."""
    dmoments, dweight, dbias = at(addresses[0], F32), at(addresses[1], F32), at(addresses[2], F32)
    for c in range(channels if given(affine) else 0):
        plain, centred = sums[c], sums[whole(channels) + c]
        scale, inverse = affine[c], affine[3 * channels + c]
        if given(dmoments):
            dmoments[c] -= scale * plain
            dmoments[channels + c] -= 0.5 * scale * inverse * inverse * centred
        if given(dweight):
            dweight[c] = inverse * centred
        if given(dbias):
            dbias[c] = plain


@kernel
def prepare_norm(channels: int, pixels: int, eps: float, momentum: float, addresses: Any) -> None:
    """Fill the `affine` table from a batch's moments, which move the running statistics, or else from those.

    A negative `momentum` asks for the plain average of all batches.
    """
    moments, affine = at(addresses[0], F32), at(addresses[1], F32)
    weight, bias = at(addresses[2], F32), at(addresses[3], F32)
    running_mean, running_variance, batches = at(addresses[4], F32), at(addresses[5], F32), at(addresses[6], COUNT)
    mean, variance = (moments, skip(moments, channels)) if given(moments) else (running_mean, running_variance)
    for c in range(channels):
        inverse = 1 / np.sqrt(variance[c] + eps)
        affine[c] = inverse * weight[c] if given(weight) else inverse
        affine[channels + c] = (bias[c] if given(bias) else 0.0) - mean[c] * affine[c]
        affine[2 * channels + c] = mean[c]
        affine[3 * channels + c] = inverse
    if given(moments) and given(batches):
        batches[0] += 1
        rate = 1 / batches[0] if momentum < 0 else momentum
        for c in range(channels):
            running_mean[c] += rate * (mean[c] - running_mean[c])
            running_variance[c] += rate * (variance[c] * pixels / (pixels - 1.0) - running_variance[c])
