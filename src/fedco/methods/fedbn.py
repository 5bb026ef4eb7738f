from fedco.methods.part import Part
from fedco.models.weights import Layout


class FedBN(Part):
    """Let each client keep its own BatchNorm layers: their scale, shift and running statistics.

    A client never takes these layers from the server. It does send them, for one purpose: the delivered model is
    the shared layers with the weighted mean of the last round's BatchNorm layers. The summary also gives the
    accuracy of each client's own model.
    """

    source = "Li et al. 2021"
    needs = ("batchnorm",)

    def keeps(self, layout: Layout, norms: list[str]) -> list[str]:
        return layout.within(norms)
