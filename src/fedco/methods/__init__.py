"""A method is a sum of small parts. These are the names that a part's author needs."""

from fedco.methods.context import Batch, Client, Server, Total
from fedco.methods.part import Part, once

__all__ = ["Batch", "Client", "Part", "Server", "Total", "once"]
