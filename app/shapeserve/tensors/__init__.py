"""Pure values: dtypes, shapes, specs, signatures and tensors."""
