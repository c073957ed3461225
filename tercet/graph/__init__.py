"""The model as a graph: load, simplify, partition, assign layouts."""
