"""Figures and one self-contained page, for a run, a comparison or a split. Nothing here needs PyTorch."""

from fedco.report.folders import write, write_partition

__all__ = ["write", "write_partition"]
