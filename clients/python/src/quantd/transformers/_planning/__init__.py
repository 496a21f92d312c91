"""Reading what a model is made of, and deciding what becomes of each of its tensors, before any work."""
