"""Everything that touches tensors."""
