"""Fine-tuning: gradients run on the engine, and the optimiser in numpy."""
