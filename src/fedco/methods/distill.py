"""The divergence by which several parts hold a client's model to the global one."""

from torch import Tensor


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(softmax(teacher) ‖ softmax(student)), as the mean over a batch.

    >>> import torch
    >>> round(divergence(torch.tensor([[0.0, 0.0]]), torch.tensor([[1.0, 3.0]]).log()).item(), 4)  # ½ ln(4/3)
    0.1438
    """
    target = teacher.log_softmax(1)
    return (target.exp() * (target - student.log_softmax(1))).sum() / len(target)
