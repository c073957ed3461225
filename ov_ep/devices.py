"""Reads the options `device_type` and `device_id`, and finds the devices that they name."""

import re
from dataclasses import dataclass

from ov_ep import runtime
from tercet.errors import OptionError, ProviderError
from tercet.provider import Provider

_DEVICE = re.compile(r"((?:CPU|GPU|NPU)(?:\.\d+)?)(?:_(FP32|FP16))?")
_SCHEDULERS = ("AUTO", "HETERO", "MULTI")
_DROPPED = ("MYRIAD", "HDDL", "VAD")


@dataclass(frozen=True)
class Devices:
    # AUTO, HETERO or MULTI, or "" for one device.
    scheduler: str
    # Each device, with the precision that ONNX Runtime's spellings such as GPU_FP16 add, or "".
    members: dict[str, str]

    @property
    def name(self) -> str:
        return f"{self.scheduler}:{','.join(self.members)}" if self.scheduler else next(iter(self.members))

    @property
    def kinds(self) -> set[str]:
        return set(map(kind_of, self.members))


def kind_of(device: str) -> str:
    return device.partition(".")[0]


def _present() -> str:
    return ", ".join(runtime.core().available_devices)


def devices_of(provider: Provider) -> Devices:
    given = provider.options.get("device_type", "CPU")
    subject, text = f"{provider.name} option 'device_type' is {given!r}", str(given).upper().replace(" ", "")
    if any(name in text for name in _DROPPED):
        raise OptionError(
            f"{subject}; OpenVINO dropped Myriad and HDDL devices in 2023.0, and this machine has {_present()}"
        )
    if text == "AUTO":
        # As OpenVINO's own AUTO, which leaves the NPU out. Each device needs its precision set by name.
        usable = (name for name in reversed(runtime.core().available_devices) if kind_of(name) != "NPU")
        text = f"AUTO:{','.join(usable)}"
    scheduler, _, listed = text.rpartition(":")
    matches = [_DEVICE.fullmatch(name) for name in listed.split(",")]
    if not all(matches) or not (scheduler in _SCHEDULERS or (not scheduler and len(matches) == 1)):
        raise OptionError(
            f"{subject}; it can be CPU, GPU, GPU.1, NPU, AUTO, or a list such as AUTO:GPU,CPU, HETERO:GPU,CPU "
            f"or MULTI:GPU,CPU, and this machine has {_present()}"
        )
    members = {match[1]: match[2] or "" for match in matches if match}
    if (number := provider.options.get("device_id")) not in (None, ""):
        members = _numbered(provider, str(number).upper(), members, bool(scheduler))
    for device in members:
        require_present(device)
    return Devices(scheduler, members)


def _numbered(provider: Provider, given: str, members: dict[str, str], is_list: bool) -> dict[str, str]:
    """`device_id` is a number, or as in ONNX Runtime a whole name such as GPU.1."""
    device, precision = next(iter(members.items()))
    chosen = f"{kind_of(device)}.{given}" if given.isdecimal() else given
    agrees = "device_type" not in provider.options or device in (chosen, kind_of(chosen))
    if is_list or not agrees or "_" in chosen or not _DEVICE.fullmatch(chosen):
        raise OptionError(
            f"{provider.name} option 'device_id' is {given!r}; it must pick one device of the kind that "
            "'device_type' names, such as 1 or 'GPU.1'"
        )
    return {"CPU" if chosen == "CPU.0" else chosen: precision}


def require_present(device: str) -> None:
    core = runtime.core()
    # Listing the devices loads every plugin, and the CPU is always there.
    present = ["CPU"] if device == "CPU" else core.available_devices
    if not any(device in (name, kind_of(name), f"{name}.0") for name in present):
        raise ProviderError(f"OpenVINO has no device {device!r} here; it has {_present()}")
