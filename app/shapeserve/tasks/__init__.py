"""Built-in pre- and postprocessing, for requests that bring something other than tensors."""
