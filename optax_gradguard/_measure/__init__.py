"""Norms, statistics, histograms and bounds. All of it runs on the device, under `jit`."""
