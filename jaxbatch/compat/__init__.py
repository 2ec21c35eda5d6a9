"""Interfaces that people bring training code for."""
