"""Turns a kernel into programs: classify it, build it from a template, lower it, render it."""
