"""Pure functions from what is observed of a model to what should be. `model.plan_model` is the way in."""
