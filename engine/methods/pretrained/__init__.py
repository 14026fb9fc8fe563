"""Class-incremental methods that start from a pretrained network, and keep no images."""
