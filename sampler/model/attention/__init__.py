"""Attention over the paged cache: one small interface, and a backend for each kind of device."""
