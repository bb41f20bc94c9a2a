"""Validates offsets and cuts each sequence into chunks."""
