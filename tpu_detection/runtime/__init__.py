"""Devices, compiled programs and the offline TPU compiler."""
