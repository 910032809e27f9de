"""Using a model without training it: generating text, and evaluating it."""
