"""Spec files: from TOML to validated attrs classes."""
