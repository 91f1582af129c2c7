"""What the pool and its workers say to each other: JSON and raw tensor bytes, never pickle.

Importing this does not import torch, so a worker can answer its parent while torch still loads.
"""
