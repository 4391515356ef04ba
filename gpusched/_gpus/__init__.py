"""What NVML says about this machine."""
