"""Models to start from: current ones on the hub, those already downloaded, and which fit here."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from mlxgpt.device import machine
from mlxgpt.errors import MlxgptError
from mlxgpt.files import read_json
from mlxgpt.settings.finetune import SMALLEST_BASE
from mlxgpt.store import hub
from mlxgpt.store.hf_config import read_architecture
from mlxgpt.store.model_folder import CONFIG
from mlxgpt.store.weight_files import weight_files

# Name: (megabytes to download, bits of a weight, what it is for). All of them chat.
_PUBLISHED = {
    SMALLEST_BASE: (271, 16, "The quickest, for a first try"),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (726, 16, "Small, in English"),
    "mlx-community/Qwen3.5-0.8B-4bit": (645, 4, "Small, in many languages"),
    "mlx-community/LFM2.5-1.2B-Instruct-4bit": (663, 4, "Small, and quick to answer"),
    "mlx-community/Qwen3.5-2B-4bit": (1_749, 4, "For narrow tasks, in many languages"),
    "mlx-community/Llama-3.2-3B-Instruct-4bit": (1_825, 4, "Older, and widely supported"),
    "mlx-community/Qwen3.5-4B-MLX-4bit": (3_061, 4, "For most tasks; can reason"),
    "mlx-community/gemma-4-e2b-it-4bit": (3_583, 4, "The smallest Gemma 4"),
    "mlx-community/LFM2.5-8B-A1B-MLX-4bit": (4_782, 4, "Experts: 1B weights for each token"),
    "mlx-community/gemma-4-e4b-it-4bit": (5_179, 4, "For most tasks; can reason"),
    "mlx-community/Qwen3.5-9B-4bit": (5_977, 4, "For harder tasks; can reason"),
    "mlx-community/gemma-4-12B-it-4bit": (6_773, 4, "For harder tasks; can reason"),
    "mlx-community/gpt-oss-20b-MXFP4-Q8": (12_104, 4, "Experts; reasons and calls tools"),
    "mlx-community/gemma-4-26b-a4b-it-4bit": (15_374, 4, "Experts: 4B weights for each token"),
    "mlx-community/Qwen3.6-27B-4bit": (16_081, 4, "Large, and slow to tune"),
    "mlx-community/Qwen3.6-35B-A3B-4bit": (20_429, 4, "Experts: 3B weights for each token"),
}
# The last of these that can be tuned in 60% of a GPU's memory is suggested.
_SUGGESTIONS = (
    SMALLEST_BASE,
    "mlx-community/Qwen3.5-0.8B-4bit",
    "mlx-community/Qwen3.5-2B-4bit",
    "mlx-community/Qwen3.5-4B-MLX-4bit",
    "mlx-community/Qwen3.5-9B-4bit",
)


@dataclass(frozen=True)
class Listing:
    name: str
    about: str
    bytes: int  # Of the download.
    downloaded: bool
    chat_bytes: int  # About the memory for a chat of a few thousand tokens.
    tuning_bytes: int  # And for LoRA on examples of up to about 1,000 tokens.
    fits_chat: bool
    fits_tuning: bool
    suggested: bool

    @property
    def fit(self) -> str:
        return (
            "chat, tuning" if self.fits_tuning else "chat only" if self.fits_chat else "too large"
        )


def models() -> list[Listing]:
    """Current chat models, small to large, then any others in the cache. It uses no network."""
    limit, here = machine.memory_limit(), {name: rest for name, *rest in _downloaded()}
    known = {name: (size * 10**6, bits, about) for name, (size, bits, about) in _PUBLISHED.items()}
    known |= {name: (size, bits, "") for name, (size, bits) in here.items() if name not in known}
    needs = {name: memory_needed(size, bits) for name, (size, bits, _) in known.items()}
    roomy = [name for name in _SUGGESTIONS if needs[name][1] <= 0.6 * limit]
    suggested = roomy[-1] if roomy and machine.backend() != "cpu" else SMALLEST_BASE
    return [
        Listing(
            name,
            about,
            size,
            name in here,
            *needs[name],
            fits_chat=needs[name][0] <= limit,
            fits_tuning=needs[name][1] <= limit,
            suggested=name == suggested,
        )
        for name, (size, _, about) in known.items()
    ]


def memory_needed(stored_bytes: int, bits: int) -> tuple[int, int]:
    """For chat and for tuning. A run's own plan is exact, but needs the model's config."""
    is_quantized = bits < 16
    weights = stored_bytes * (1 if is_quantized else 8 * machine.compute_dtype().size / bits)
    return round(1.05 * weights + 0.5e9), round(1.25 * weights + 2.2e9)


def _downloaded() -> Iterator[tuple[str, int, int]]:
    """The name, bytes and bits of each cached model that is whole and of one of our families."""
    for name, folder in hub.cached_models():
        with suppress(MlxgptError, OSError):
            config = read_json(folder / CONFIG)
            parameters = read_architecture(config, name).parameters
            size = sum(path.stat().st_size for path in weight_files(folder, name))
            is_quantized = "quantization" in config or "quantization_config" in config
            yield name, size, 4 if is_quantized else 32 if size > 3.5 * parameters else 16
