"""Fetch a model's config from the Hugging Face Hub: the only use of the network."""

from functools import cache
from pathlib import Path

from perfmodel.errors import ConfigError

_FILES = ("config.json", "transformer/config.json")  # the second is a diffusion pipeline's


@cache
def hub_config(name: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ConfigError(
            f"model '{name}' is not a file or a preset; to read it from the Hugging Face Hub, "
            "pip install 'perfmodel[hub]'"
        ) from None
    is_unreachable = False
    for file in _FILES:
        try:
            return Path(hf_hub_download(name, file))
        except errors.EntryNotFoundError as error:  # the next file may be there, or in the cache
            is_unreachable |= isinstance(error, errors.LocalEntryNotFoundError)
        except errors.GatedRepoError as error:
            raise ConfigError(
                f"model '{name}' is gated on the Hugging Face Hub; accept its licence on its page, "
                "and run `hf auth login`"
            ) from error
        except Exception as error:  # its HTTP client's errors share no base with its own
            raise ConfigError(
                f"model '{name}' is not a file or a preset, and the Hugging Face Hub did not give "
                f"its {file} ({type(error).__name__}); check the name and the network; a private "
                "or gated model needs `hf auth login`, and its licence accepted"
            ) from error
    if is_unreachable:
        raise ConfigError(
            f"model '{name}' is not a file or a preset, nor in the cache of the Hugging Face Hub, "
            "which was not reached; check the network, and that HF_HUB_OFFLINE is not set"
        )
    raise ConfigError(f"model '{name}' has no config.json on the Hugging Face Hub")
