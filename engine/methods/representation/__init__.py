"""Continual representation learning (Marczak et al.): any objective with any strategy against forgetting."""
