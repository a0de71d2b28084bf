"""Admission control for LLM generation."""
