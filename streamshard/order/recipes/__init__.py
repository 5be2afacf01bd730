"""The order of a recipe: each source an endless tape, and a run that takes from them round by round."""
