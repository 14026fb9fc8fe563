"""The loop, the step and its engines, and the batches that feed them."""
