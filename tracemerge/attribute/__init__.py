"""Sensor response, fit, bounds and roll-up. Arrays in, arrays out, no I/O. docs/method.md explains the method."""
