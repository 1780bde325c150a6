"""Runs a pytest suite on adverb's software RDMA NICs: `pytest --adverb-nic soft,mlx5,efa`."""

from .fabric import AdverbError, Fabric

__all__ = ["AdverbError", "Fabric"]
