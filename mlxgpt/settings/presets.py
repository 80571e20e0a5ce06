"""Model sizes for training from scratch, each with the recipe that suits it."""

from dataclasses import dataclass

from mlxgpt.settings.run import PresetName


@dataclass(frozen=True)
class Preset:
    summary: str
    layers: int
    width: int
    heads: int
    mlp_width: int
    context: int
    batch_size: int
    vocab_size: (
        int  # The most tokens for BPE, before adding any for a large script such as Chinese.
    )
    learning_rate: float  # Muon's.
    weight_decay: float
    average: float  # Of the weights, over this share of the run.
    tokens: int  # The default budget, unless the corpus is too small for it.
    least_characters: int  # A corpus this large gets this preset on a GPU.
    for_a_book: tuple[int, int] | None = None  # Other epochs and batch size, for its characters.


PRESETS: dict[PresetName, Preset] = {
    "tiny": Preset(
        "2 × 96: seconds on a CPU",
        layers=2,
        width=96,
        heads=4,
        mlp_width=192,
        context=64,
        batch_size=12,
        vocab_size=512,
        learning_rate=0.028,
        weight_decay=0.01,
        average=0.0,
        tokens=261_120,
        least_characters=0,
    ),
    "mini": Preset(
        "3 × 128: about a minute on a CPU",
        layers=3,
        width=128,
        heads=4,
        mlp_width=320,
        context=96,
        batch_size=16,
        vocab_size=1024,
        learning_rate=0.025,
        weight_decay=0.01,
        average=0.05,
        tokens=900_000,
        least_characters=20_000,
    ),
    "small": Preset(
        "6 × 384: a book or a few, in minutes on a GPU",
        layers=6,
        width=384,
        heads=6,
        mlp_width=1024,
        context=256,
        batch_size=64,
        vocab_size=4096,
        learning_rate=0.05,
        weight_decay=0.05,
        average=0.1,
        tokens=100_000_000,
        least_characters=800_000,
        # It has several weights for each character of a book. Smaller batches teach it the book in
        # fewer passes, and more passes only teach it by heart.
        for_a_book=(4, 48),
    ),
    "medium": Preset(
        "8 × 512: a library, in hours on a GPU",
        layers=8,
        width=512,
        heads=8,
        mlp_width=1408,
        context=512,
        batch_size=64,
        vocab_size=16_384,
        learning_rate=0.02,
        weight_decay=0.02,
        average=0.03,
        tokens=500_000_000,
        least_characters=100_000_000,
    ),
    "gpt2": Preset(
        "12 × 768, GPT-2's size: gigabytes of text, in days on a GPU",
        layers=12,
        width=768,
        heads=12,
        mlp_width=2048,
        context=1024,
        batch_size=128,
        vocab_size=32_768,
        learning_rate=0.02,
        weight_decay=0.01,
        average=0.02,
        tokens=2_500_000_000,
        least_characters=4_000_000_000,
    ),
}


def fitting_preset(characters: int, has_gpu: bool) -> PresetName:
    """The largest preset that the corpus is big enough for; a CPU stops at `mini`."""
    names: list[PresetName] = list(PRESETS) if has_gpu else ["tiny", "mini"]
    return [name for name in names if characters >= PRESETS[name].least_characters][-1]
