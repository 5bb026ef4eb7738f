"""Dense convolution, a block of images at a time, so that all but the stored input and output stays in cache.

`plan` is a record from `fedco.accel.plans`. Its fields that end in `_at` are offsets into the scratch memory.
"""

from typing import Any

from fedco.accel.kernels import channels as per_channel
from fedco.accel.kernels.channels import Activation, whole
from fedco.accel.kernels.matrix import BYTE, F32, F64, HEADER, INDEX, as_words, multiply, transpose
from fedco.accel.kernels.simd import at, clear, given, per_word, skip
from fedco.jit import kernel


@kernel
def pack(like: Any, plan: Any, weight: int, packed: int) -> None:
    """Weights as inputs × taps × outputs, and after them, in bfloat16, the same with inputs in pairs."""
    depth, width = plan.inputs * plan.taps, whole(plan.outputs)
    transpose(at(weight, F32), plan.outputs, depth, depth, at(packed, like), width)
    as_words(like, at(packed, like), plan.inputs, plan.taps * width, at(packed + plan.paired_weights, F32))


@kernel
def forward(like: Any, plan: Any, batch: int, activation: Activation, addresses: Any) -> None:
    scratch, x, affine, packed, bias, y, choices, moments = addresses
    inputs, outputs, table = plan.inputs, plan.outputs, at(plan.forward, INDEX)
    staged, raw = at(scratch + plan.staged_at, like), at(scratch + plan.raw_at, F32)
    sums, pivots = at(scratch + plan.output_sums_at, F64), at(scratch + plan.pivots_at, F32)
    weights, panel = at(packed + plan.paired_weights, F32), at(scratch + plan.panel_at, F32)
    clear(at(scratch, BYTE), plan.forward_zeros)
    for first in range(0, batch, plan.block):
        images = min(plan.block, batch - first)
        source = skip(at(x, like), first * plan.input_pixels * inputs)
        per_channel.stage(
            source, images * plan.input_pixels, inputs, at(affine, F32), activation, staged, at(plan.places, INDEX)
        )
        multiply(like, table, images * table[3], table[1] + 0, at(staged, F32), weights, raw, first < 0, panel)
        if first == 0:
            per_channel.choose_pivots(raw, outputs, at(bias, F32), pivots)
        done, pixels = first * plan.output_pixels, images * plan.output_pixels
        target, chosen = skip(at(y, like), done * outputs), skip(at(choices, BYTE), done * whole(outputs))
        per_channel.finish(raw, pixels, plan.window, outputs, at(bias, F32), target, chosen, pivots, sums)
    per_channel.write_moments(sums, pivots, batch * plan.output_pixels, outputs, at(moments, F32))


@kernel
def backward(like: Any, plan: Any, batch: int, activation: Activation, addresses: Any) -> None:
    scratch, x, affine, packed, y, choices, moments, dy, dmoments, dx, dnorm, dweight, dbias = addresses
    inputs, outputs, pair = plan.inputs, plan.outputs, per_word(like)
    staged, draw = at(scratch + plan.staged_at, like), at(scratch + plan.draw_at, like)
    dstaged, totals = at(scratch + plan.dstaged_at, F32), at(scratch + plan.totals_at, F32)
    input_sums, output_sums = at(scratch + plan.input_sums_at, F64), at(scratch + plan.output_sums_at, F64)
    weights, panel = at(scratch + plan.weights_at, F32), at(scratch + plan.panel_at, F32)
    clear(at(scratch, BYTE), plan.backward_zeros)
    if dx:
        words = plan.taps * whole(outputs) // pair
        transpose(at(packed, F32), inputs, words, words, weights, whole(inputs))
    share = 1 / (batch * plan.output_pixels)
    for first in range(0, batch, plan.block):
        images = min(plan.block, batch - first)
        done, pixels = first * plan.output_pixels, images * plan.output_pixels
        gradient, result = skip(at(dy, like), done * outputs), skip(at(y, like), done * outputs)
        chosen = skip(at(choices, BYTE), done * whole(outputs))
        output = gradient, result, chosen, at(moments, F32), at(dmoments, F32), share
        per_channel.unfinish(output, pixels, plan.window, outputs, draw, at(plan.raw_places, INDEX), output_sums)
        done, pixels = first * plan.input_pixels, images * plan.input_pixels
        source = skip(at(x, like), done * inputs)
        if dweight:
            per_channel.stage(source, pixels, inputs, at(affine, F32), activation, staged, at(plan.places, INDEX))
            left = as_words(like, staged, images, plan.staged_size, at(scratch + plan.paired_staged_at, F32))
            right = as_words(like, draw, images, plan.raw_size, at(scratch + plan.paired_draw_at, F32))
            table = at(plan.weight_gradient, INDEX)
            depth = (images + pair - 1) // pair * table[3]
            multiply(like, table, table[0] + 0, depth, left, right, totals, first > 0, panel)
        if dx:
            table = at(plan.input_gradient, INDEX)
            for _ in range(plan.phases):
                multiply(
                    like, table, images * table[3], table[1] + 0, at(draw, F32), weights, dstaged, first < 0, panel
                )
                table = skip(table, HEADER + 2 * (table[0] + table[1]))
            target = skip(at(dx, like), done * inputs)
            per_channel.unstage(dstaged, source, pixels, inputs, at(affine, F32), activation, target, input_sums)
    per_channel.norm_gradients(input_sums, at(affine, F32), inputs, at(dnorm, F32))
    per_channel.write_sums(output_sums, outputs, at(dbias, F32))
    if given(at(dweight, F32)):
        depth = inputs * plan.taps
        transpose(totals, depth, outputs, whole(outputs), at(dweight, F32), depth)
