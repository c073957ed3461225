"""The operators that leave their arithmetic to NumPy or onnx.reference. No other module may define one.

They run on the host, whatever the providers, and `explain()` marks them.
"""
