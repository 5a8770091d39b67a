"""Checking values against the constructors that take them, and describing calls to those constructors."""
