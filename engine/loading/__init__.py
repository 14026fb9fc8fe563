"""From YAML to a recipe, and from a recipe to the classes that it names."""
