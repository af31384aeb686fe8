"""A device and a setting, such as a precision, from which the scenarios create their Trainers."""

from dataclasses import dataclass

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from tests.helpers import QUIET_TRAINER_ARGUMENTS

PRECISIONS = ("16-mixed", "bf16-mixed", "16-true", "bf16-true")
SETTINGS = ("default", *PRECISIONS, "tf32", "deterministic", "ddp")


@dataclass
class DeviceConfig:
    device: torch.device
    setting: str

    @property
    def tolerance(self):
        """The absolute tolerance for comparing probabilities or mean losses."""
        return 0.05 if self.setting in PRECISIONS else 0.01 if self.setting == "tf32" else 1e-3

    def make_device_arguments(self):
        if self.device.type not in ("cpu", "cuda"):
            from tests.devices.fake_accelerator import Accelerator

            return {"strategy": SingleDeviceStrategy(self.device, Accelerator())}
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        strategy = DDPStrategy(process_group_backend=backend) if self.setting == "ddp" else "auto"
        return {"accelerator": self.device.type, "devices": 1, "strategy": strategy}

    def make_precision_arguments(self):
        if self.setting == "16-mixed" and self.device.type == "cpu":
            # Lightning would fall back to bfloat16, which has no gradient scaler.
            return {"plugins": [MixedPrecision("16-mixed", "cpu")]}
        if self.setting in PRECISIONS:
            return {"precision": self.setting}
        return {"deterministic": self.setting == "deterministic"}

    def make_trainer(self, *callbacks, **settings):
        torch.set_float32_matmul_precision("high" if self.setting == "tf32" else "highest")
        return L.Trainer(
            callbacks=list(callbacks),
            **QUIET_TRAINER_ARGUMENTS | self.make_device_arguments() | self.make_precision_arguments() | settings,
        )
