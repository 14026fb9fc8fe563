"""Class-incremental learning: Murata et al.'s framework, its baselines, and the usual references."""
