"""The GPU architectures that kernels are built for, and the sets that instructions exist on."""

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a", "sm_121a")

HOPPER = ("sm_90a",)
FROM_ADA = ARCHITECTURES[2:]
FROM_HOPPER = ARCHITECTURES[3:]
BLACKWELL = ARCHITECTURES[4:]
DATACENTRE_BLACKWELL = ("sm_100a", "sm_103a")
DESKTOP_BLACKWELL = ("sm_120a", "sm_121a")

# Of a multiprocessor.
SHARED_BYTES = dict(
    zip(ARCHITECTURES, [kib << 10 for kib in (164, 100, 100, 228, 228, 228, 100, 100)], strict=True)
)


def architecture_of(major: int, minor: int) -> str:
    """Return the target for a device. One that is not listed gets only kernels free of inline PTX."""
    name = f"sm_{major}{minor}"
    return f"{name}a" if f"{name}a" in ARCHITECTURES else name


def compute_capability(architecture: str) -> tuple:
    """Return `"sm_90a"` as Numba spells it: `(9, 0, "a")`."""
    digits = architecture.removeprefix("sm_").removesuffix("a")
    capability = divmod(int(digits), 10)
    return (*capability, "a") if architecture.endswith("a") else capability
