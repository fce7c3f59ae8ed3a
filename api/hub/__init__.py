"""Pretrained models by name, as `hf:NAME` and `timm:NAME`, with samples from files of media."""
