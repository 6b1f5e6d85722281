"""Files of pretrained models, from Hugging Face."""

from pathlib import Path

from huggingface_hub import hf_hub_download


class ModelError(Exception):
    """A model's file is unusable. The message is one line that gives the source, the cause and the way out."""


def download(repository: str, filename: str) -> Path:
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # each version of the client lets other kinds of network error through
        raise ModelError(
            f"{repository}: cannot download {filename} ({type(error).__name__}). "
            "Check the name and the connection, or give a local copy."
        ) from error
