import pytest


def matrix(*values):
    """One case of a parametrised test, left to `make test-matrix`."""
    return pytest.param(*values, marks=pytest.mark.matrix)


def skip_unless_on_the_hub(name):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
