"""Plans a step from the live tensors, and runs the plan. step.py tells the whole story."""
