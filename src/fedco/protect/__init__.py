"""Protections against faulty clients, disclosure and large uploads. They work on named tensors, and know no method."""
