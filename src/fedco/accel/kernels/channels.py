"""What happens to each channel before and after a convolution, forwards and backwards.

A layer stores its raw output and that output's moments. Its reader applies BatchNorm, as an `affine` table with the
rows scale, shift, mean and 1/deviation, and then the activation. So neither makes its own pass over memory.
"""

from typing import Any

import numpy as np

from fedco.accel.kernels.matrix import F32
from fedco.accel.kernels.simd import (
    LANES,
    accumulate,
    at,
    clamp,
    fma,
    given,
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
CLAMP, HARD_SWISH, SILU = 0.0, 1.0, 2.0
IDENTITY = CLAMP, -np.inf, np.inf
RUN = 16
"""Pixels that are handled together: a channel's constants stay in registers, and its float32 sums stay short."""
AHEAD = 2048
"""How many values ahead of a pass memory is requested."""


@inlined
def whole(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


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
        return where((z <= low) | (z >= high), 0.0, gradient)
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
def stage(x: Any, pixels: int, channels: int, affine: Any, activation: Activation, target: Any, places: Any) -> None:
    """Normalise and activate pixels, and lay them out at `places`."""
    for first in range(0, pixels, RUN):
        for c in range(0, channels, LANES):
            count = channels - c
            scale, shift, _ = constants(affine, c, channels)
            for p in range(first, min(first + RUN, pixels)):
                prefetch(x, p * channels + c + AHEAD)
                z = fma(load(x, p * channels + c, count), scale, shift)
                store(target, places[p] + c, count, activate(z, activation))


@routine
def unstage(
    gradient: Any, x: Any, pixels: int, channels: int, affine: Any, activation: Activation, dx: Any, sums: Any
) -> None:
    """The reverse of `stage`, from rows of whole vectors. Adds to the `sums` that `norm_gradients` takes."""
    width = whole(channels)
    for first in range(0, pixels, RUN):
        for c in range(0, channels, LANES):
            count = channels - c
            scale, shift, mean = constants(affine, c, channels)
            plain = centred = splat(0.0)
            for p in range(first, min(first + RUN, pixels)):
                prefetch(dx, p * channels + c + AHEAD)
                value = load(x, p * channels + c, count)
                dz = through(load(gradient, p * width + c, LANES), fma(value, scale, shift), activation)
                store(dx, p * channels + c, count, dz * scale)
                plain += dz
                centred = fma(dz, value - mean, centred)
            accumulate(sums, c, plain)
            accumulate(sums, width + c, centred)


@routine
def finish(
    raw: Any, pixels: int, window: int, channels: int, bias: Any, y: Any, choices: Any, pivots: Any, sums: Any
) -> None:
    """Store the largest of each `window` rows, plus the bias, and add to the `sums` that `write_moments` takes.

    Sums are taken about `pivots`, values near the mean, so that the variance does not cancel.
    """
    width = whole(channels)
    for first in range(0, pixels, RUN):
        for c in range(0, channels, LANES):
            count = channels - c
            offset = load(bias, c, count) if given(bias) else splat(0.0)
            pivot = load(pivots, c, LANES)
            plain = squares = splat(0.0)
            for p in range(first, min(first + RUN, pixels)):
                prefetch(y, p * channels + c + AHEAD)
                best = load(raw, p * window * width + c, LANES)
                if window > 1:
                    choice = position = splat(0.0)
                    for j in range(1, window):
                        value = load(raw, (p * window + j) * width + c, LANES)
                        better = (value > best) | (value != value)
                        position += 1.0
                        best, choice = where(better, value, best), where(better, position, choice)
                    store(choices, p * width + c, LANES, choice)
                deviation = store(y, p * channels + c, count, best + offset) - pivot
                plain += deviation
                squares = fma(deviation, deviation, squares)
            accumulate(sums, c, plain)
            accumulate(sums, width + c, squares)


@routine
def choose_pivots(raw: Any, channels: int, bias: Any, pivots: Any) -> None:
    for c in range(0, channels, LANES):
        offset = load(bias, c, channels - c) if given(bias) else splat(0.0)
        store(pivots, c, LANES, load(raw, c, channels - c) + offset)


@routine
def unfinish(output: Any, pixels: int, window: int, channels: int, target: Any, places: Any, sums: Any) -> None:
    """The reverse of `finish`: lay the raw rows' gradients out at `places`, and add the bias's to `sums`."""
    dy, y, choices, moments, dmoments, share = output
    width = whole(channels)
    for first in range(0, pixels, RUN):
        for c in range(0, channels, LANES):
            count = channels - c
            slope, mean, level = moment_terms(moments, dmoments, c, channels, share)
            total = splat(0.0)
            for p in range(first, min(first + RUN, pixels)):
                prefetch(dy, p * channels + c + AHEAD)
                value = load(dy, p * channels + c, count)
                if given(dmoments):
                    prefetch(y, p * channels + c + AHEAD)
                    value += fma(load(y, p * channels + c, count) - mean, slope, level)
                total += value
                if window > 1:
                    choice, position = load(choices, p * width + c, LANES), splat(0.0)
                    for j in range(window):
                        store(target, places[p * window + j] + c, count, where(choice != position, 0.0, value))
                        position += 1.0
                else:
                    store(target, places[p] + c, count, value)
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
def norm_gradients(sums: Any, affine: Any, channels: int, target: Any) -> None:
    """Rows for BatchNorm's mean, variance, weight and bias."""
    if given(affine):
        for c in range(channels):
            plain, centred = sums[c], sums[whole(channels) + c]
            scale, inverse = affine[c], affine[3 * channels + c]
            target[c] = -scale * plain
            target[channels + c] = -0.5 * scale * inverse * inverse * centred
            target[2 * channels + c] = inverse * centred
            target[3 * channels + c] = plain


@kernel
def prepare_norm(channels: int, pixels: int, eps: float, momentum: float, addresses: Any) -> None:
    """Fill the `affine` table from a batch's moments, which move the running statistics, or else from those."""
    moments, affine = at(addresses[0], F32), at(addresses[1], F32)
    weight, bias = at(addresses[2], F32), at(addresses[3], F32)
    running_mean, running_variance = at(addresses[4], F32), at(addresses[5], F32)
    mean, variance = (moments, skip(moments, channels)) if given(moments) else (running_mean, running_variance)
    for c in range(channels):
        inverse = 1 / np.sqrt(variance[c] + eps)
        scale = inverse * weight[c] if given(weight) else inverse
        affine[c] = scale
        affine[channels + c] = (bias[c] if given(bias) else 0.0) - mean[c] * affine[c]
        affine[2 * channels + c] = mean[c]
        affine[3 * channels + c] = inverse
    if given(moments) and given(running_mean):
        for c in range(channels):
            running_mean[c] += momentum * (mean[c] - running_mean[c])
            running_variance[c] += momentum * (variance[c] * pixels / (pixels - 1.0) - running_variance[c])
