"""Results in, a comparison out: differences, optima and energy-delay products. No I/O."""
