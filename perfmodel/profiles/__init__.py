"""PyTorch profiler traces: read, set beside a prediction, and turned into a calibration."""
