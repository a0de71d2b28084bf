"""Checking a guard's set-up against its live engines, for `admission doctor`."""
