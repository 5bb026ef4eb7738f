"""A model as one ONNX file, from stored samples to probabilities."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fedco.errors import UserError, describe, extra
from fedco.records import replacing

if TYPE_CHECKING:
    from fedco.use.model import Model

_IMAGES = (
    "N×H×W×C images in {sample_type}, upright, in RGB or grey, on white where transparent, and resized to H×W as a "
    "whole with Pillow's bilinear filter. A 16-bit file's values are divided by 65535. Normalisation is inside."
)
_TABLE = (
    "N×F in float32: the inputs of each of `columns` in turn. A column with `categories` has one for each, which is 1 "
    "where the cell's trimmed lower-case text equals it, and otherwise 0; if it equals none, they are its `mean`. Any "
    "other column has the number, or the first of its `mean` if that is missing, and if it is `flagged` then 1 for "
    "missing or else 0. Scaling is inside."
)
_ARRAYS = "Samples as the training arrays had them, in {sample_type} and with channels last. Normalisation is inside."


def export(model: "Model", path: Path) -> Path:
    extra("onnxscript", "onnx")
    if path.suffix.lower() != ".onnx":
        raise UserError(f"{path} does not end in .onnx, and ONNX is the one format of export.")
    summary = model.summary
    example = torch.zeros(2, *summary["sample_shape"], dtype=getattr(torch, summary["sample_type"]))
    names = {"input_names": ["samples"], "output_names": ["probabilities"]}
    try:
        with _quiet():
            shapes = ({0: torch.export.Dim("batch")},)
            program = torch.onnx.export(model.whole(), (example,), dynamic_shapes=shapes, verbose=False, **names)  # type: ignore[arg-type]
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"PyTorch cannot export this model. {describe(error.__cause__ or error)}") from error
    assert program is not None
    from_files = len(summary["sample_shape"]) == 3 and (
        summary["data_kind"] != "arrays" or example.dtype == torch.uint8
    )
    stated = {
        "classes": json.dumps(model.classes),
        "samples": (_TABLE if summary["columns"] else _IMAGES if from_files else _ARRAYS).format_map(summary),
    }
    program.model.metadata_props.update(
        stated | ({"columns": json.dumps(summary["columns"])} if summary["columns"] else {})
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    try:
        with replacing(path) as partial:
            extra("onnx").save(program.model_proto, partial)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    return path


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecations and of libraries that it does without."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
