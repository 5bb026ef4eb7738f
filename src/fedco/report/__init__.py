"""Figures and one self-contained page, for a run, a comparison or a split. Nothing here needs PyTorch."""

from fedco.report.folders import write, write_partition
from fedco.report.skew import Split

__all__ = ["Split", "write", "write_partition"]
