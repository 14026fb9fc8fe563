"""Plain modules. They know nothing of tasks, devices or compilation."""
