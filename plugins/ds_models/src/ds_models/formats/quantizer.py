"""What lets `from_pretrained` open a saved quantized model.

It is imported while transformers is still importing its models' base class.
"""

# mypy: disable-error-code="no-untyped-call, no-untyped-def, untyped-decorator"

from __future__ import annotations

from pathlib import Path
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ds_accel import DsAccelError
from ds_models.formats import METHOD


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True  # which is to say that it only opens what is already quantized
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **options: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise DsAccelError("a quantized model cannot be offloaded to disk")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        from ds_accel.weights import WeightFiles
        from ds_models import hub
        from ds_models.formats import stored

        settings = vars(self.quantization_config)
        self._name = str(Path(options["checkpoint_files"][0]).parent)
        with hub.using(self._name):
            stored.check_settings(settings)
            stored.check_files(files := WeightFiles(self._name), settings)
            self._placeholders = stored.Placeholders(model, settings, model.dtype)
            self._placeholders.check_count(files)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        from ds_models import hub

        self.remove_quantization_config(model)  # so that it is like one from `ds_models.load`
        with hub.using(self._name):
            self._placeholders.fill()
