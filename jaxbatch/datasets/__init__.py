"""Readers for files of public datasets."""
