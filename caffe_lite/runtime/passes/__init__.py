"""Analyses of a graph. Each returns a value and changes neither the graph nor its layers."""
