"""The model, the noising processes and the samplers.

These files import only torch, NumPy and each other. An export copies them as they are.
"""
