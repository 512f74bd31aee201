import gc


def pytest_collection_finish():
    """PyTorch and JAX load a million objects, which every full collection would visit again."""
    gc.collect()
    gc.freeze()
