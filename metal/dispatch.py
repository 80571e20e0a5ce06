from typing import Literal

KernelChoice = Literal["auto", "custom", "builtin"]


def use_kernels(choice: KernelChoice) -> None:
    pass


def kernels_used() -> dict[str, str]:
    return dict.fromkeys(("rms_norm", "add_rms_norm", "split_qkv", "attention"), "builtin")
