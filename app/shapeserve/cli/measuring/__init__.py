"""`compare` and `profile`: run models on the same data, and measure them."""
