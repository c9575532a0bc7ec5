"""Finds a model's files, in a folder or on the hub, and reads all of them but the weights."""

import glob
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from draftline.errors import DraftlineError, brief

_MIN_CONTEXT = 8
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "mask_embedding.pt"]
_WEIGHTS = "model.safetensors"
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"]
_PICKLED_WEIGHTS = "pytorch_model.bin"
_CONFIG_CLASSES = {"mimo": "qwen2"}  # transformers has none of that name
_INDEX = "model.safetensors.index.json"
_FINGERPRINT_SAMPLES = 64


@dataclass(frozen=True)
class Checkpoint:
    """Code that comes with a checkpoint is never run."""

    name: str
    folder: Path
    hub_commit: str | None
    is_dummy: bool = False  # its weights are random, and not read

    @classmethod
    def find(cls, name: str, is_dummy: bool = False, revision: str | None = None) -> "Checkpoint":
        """Downloads everything but the weights, so that a model can be refused before gigabytes move."""
        path = Path(name).expanduser()
        if name and path.is_dir():
            if revision:
                raise DraftlineError(f"Model {name!r} is a folder, which has no revisions. Leave --revision out.")
            checkpoint = cls(name, path, None, is_dummy)
        elif name.startswith(("/", ".", "~")) or path.exists():
            raise DraftlineError(f"Model {name!r} is not a folder. Give a checkpoint's folder or a hub name.")
        else:
            folder = _download(name, revision, _SMALL_FILES)
            checkpoint = cls(name, folder, folder.name, is_dummy)
        if not (checkpoint.folder / "config.json").is_file():
            raise DraftlineError(f"Model {name!r} has no config.json. Use a checkpoint in transformers' format.")
        return checkpoint

    @cached_property
    def revision(self) -> str:
        """The hub commit, or a fingerprint that is the same for every copy of a folder."""
        # It names the queue, and random weights must never answer for the real ones.
        return (self.hub_commit or self._fingerprint()) + "-dummy" * self.is_dummy

    def _fingerprint(self) -> str:
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        paths = {*self.folder.glob("model*.safetensors"), *self._shards()}
        for path in sorted(paths) or [self.folder / _PICKLED_WEIGHTS]:
            if path.is_file():
                size = path.stat().st_size
                with path.open("rb") as file:
                    for index in range(_FINGERPRINT_SAMPLES):
                        file.seek(size * index // _FINGERPRINT_SAMPLES)
                        digest.update(file.read(4096))
        return digest.hexdigest()[:40]

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / file_name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise self.broken(file_name, error) from error
        if not isinstance(content, dict):
            raise self.broken(file_name, ValueError("it is not a JSON object"))
        return content

    @cached_property
    def config(self) -> Any:
        """transformers' config, with its defaults filled in."""
        from transformers import CONFIG_MAPPING  # takes seconds, which a mistyped name needn't wait for

        settings = self.read_json("config.json")
        kind = _CONFIG_CLASSES.get(named := str(settings.get("model_type")), named)
        if kind not in CONFIG_MAPPING:
            raise DraftlineError(
                f"Model {self.name!r} has the model_type {named!r}, which transformers doesn't know. "
                "Use another model: code that comes with a checkpoint is never run."
            )
        return self.build_config(kind, settings)

    def build_config(self, kind: str, settings: dict[str, Any]) -> Any:
        from transformers import CONFIG_MAPPING

        settings = settings | {"model_type": kind}
        try:
            if kind == "llama" and all(settings.get(key) for key in ("head_dim", "hidden_size", "num_attention_heads")):
                # transformers wants the heads to divide the width, even where head_dim makes that needless.
                config = CONFIG_MAPPING[kind].from_dict(settings | {"hidden_size": settings["num_attention_heads"]})
                config.hidden_size = settings["hidden_size"]
                return config
            return CONFIG_MAPPING[kind].from_dict(settings)
        except Exception as error:  # its validators raise many kinds
            raise self.broken("config.json", error) from error

    @property
    def text_config(self) -> Any:
        """The same, or in a model that also reads images or sound, that of its language model."""
        return self.config.get_text_config()

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).exists() for name in _TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not self.has_tokenizer:
            raise DraftlineError(f"Model {self.name!r} has no tokenizer. Add its tokenizer.json to the folder.")
        config = self.config
        try:
            return AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=False)
        except Exception as error:  # the Rust library raises plain Exception
            raise self.broken("the tokenizer", error) from error

    def context_limit(self, requested: int | None) -> int:
        if (stated := getattr(self.text_config, "max_position_embeddings", requested)) is None:
            raise DraftlineError(f"The config.json of {self.name!r} states no context length. Give --max-model-len.")
        limit, rope = int(stated), getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            # Such configs often leave max_position_embeddings at its length before scaling.
            limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
        if limit < _MIN_CONTEXT:
            raise self.broken("config.json", ValueError(f"max_position_embeddings is below {_MIN_CONTEXT}"))
        if requested and requested > limit:
            raise DraftlineError(f"--max-model-len is {requested} but {self.name!r} supports {limit} tokens. Lower it.")
        return requested or limit

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        if self.hub_commit and not all(path.is_file() for path in self._weight_paths()):
            self._fetch([_WEIGHTS, *(path.name for path in self._shards())])
        paths = self._weight_paths()
        for path in paths:
            if not path.is_file():
                raise DraftlineError(
                    f"Model {self.name!r} lacks {path.name}. Use a complete checkpoint in the safetensors "
                    "format, or --load-format dummy for random weights."
                )
        return paths

    def _weight_paths(self) -> list[Path]:
        single, shards = self.folder / _WEIGHTS, self._shards()
        if single in shards or (shards and not single.exists()):  # else an index is left over from before a merge
            return shards
        if (self.folder / _INDEX).exists() and not single.exists():
            raise self.broken(_INDEX, ValueError("it has no weight_map"))
        return [single]

    def _shards(self) -> list[Path]:
        """They may have any name: GLM-4.6 has an mtp.safetensors."""
        files = self.read_json(_INDEX).get("weight_map")
        names = set(map(str, files.values())) if isinstance(files, dict) else set()
        return sorted({self.folder / Path(name).name for name in names})

    def _fetch(self, file_names: list[str]) -> None:
        _download(self.name, self.hub_commit, [glob.escape(name) for name in file_names], shows_progress=True)

    def pickled_weights(self) -> Path | None:
        """For drafters that were published without safetensors. Downloads the file if need be."""
        path = self.folder / _PICKLED_WEIGHTS
        if self.hub_commit and not path.is_file():
            self._fetch([path.name])
        return path if path.is_file() else None

    def broken(self, part: str, error: Exception) -> DraftlineError:
        return DraftlineError(f"Can't read {part} of {self.name!r}: {brief(error)}. Repair or download it again.")


def _download(name: str, revision: str | None, patterns: list[str], shows_progress: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]  # documented there
    from tqdm import tqdm

    def fetch(**options: Any) -> Path:
        files = snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", **options)
        return Path(str(files))

    try:
        if shows_progress:
            return fetch(tqdm_class=tqdm)
        with disable_progress_bars():
            return fetch()
    except errors.RevisionNotFoundError as error:
        raise DraftlineError(f"Model {name!r} has no revision {revision!r}. Check --revision.", "NOT_FOUND") from error
    except errors.GatedRepoError as error:
        raise DraftlineError(f"Model {name!r} is gated. Accept its terms on the hub and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DraftlineError(
            f"Model {name!r} is neither a folder nor on the hub. Check the name, or set HF_TOKEN if it is private.",
            "NOT_FOUND",
        ) from error
    except Exception as error:  # the network and the disk fail in many ways
        raise DraftlineError(
            f"Model {name!r} is not a folder and can't be downloaded ({brief(error.__cause__ or error)}). "
            "Check the name, the network and HF_TOKEN.",
            "NOT_FOUND",
        ) from error
