"""The settings of a run, read from YAML. docs/configuration.md explains each key."""

from tpu_detection.config.families.rcnn import RcnnOptions as ModelOptions  # Its name in stored pickles.
from tpu_detection.config.files import load_config, read_settings, shipped_configs
from tpu_detection.config.model import ModelConfig
from tpu_detection.config.schema import KEYS, Config, parse_config
from tpu_detection.config.sections import (
    AugmentConfig,
    CheckpointConfig,
    DataConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainConfig,
)
from tpu_detection.core.specs import Task

__all__ = [
    "KEYS",
    "AugmentConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "ModelConfig",
    "ModelOptions",
    "OptimizerConfig",
    "ScheduleConfig",
    "Task",
    "TrainConfig",
    "load_config",
    "parse_config",
    "read_settings",
    "shipped_configs",
]
