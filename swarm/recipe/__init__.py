"""What to train: model, data, budget, optimizer and merge settings."""

from swarm.recipe.build import build_recipe, explain, flatten, gather_keys, recipe_from_keys
from swarm.recipe.merge import MergeSettings
from swarm.recipe.schema import Recipe

__all__ = ["MergeSettings", "Recipe", "build_recipe", "explain", "flatten", "gather_keys", "recipe_from_keys"]
