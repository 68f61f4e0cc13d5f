"""Building and filling SGLang's models on its ranks."""

import copy
from unittest import mock

from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader import get_model_loader
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang_on_cpu import CPU, building

from engine_models import assert_same, overwrite, state_of


def filled(model_config, load_format="shardload", source=None, **options):
    """SGLang's later repacking needs kernels that are not installed."""
    model_config = copy.copy(model_config)
    model_config.model_path = str(source or model_config.model_path)
    load_config = LoadConfig(load_format, model_loader_extra_config=options)
    loader = get_model_loader(load_config, model_config)
    arguments = {"model_config": model_config, "device_config": CPU}
    with (
        building(model_config, load_config),
        mock.patch.object(DefaultModelLoader, "postprocess_weights"),
    ):
        model = loader.construct_model(**arguments)
        overwrite(model)
        return loader.load_weights(model=model, **arguments)


def loaded(*arguments, **options):
    return state_of(filled(*arguments, **options))


def compare(model_config, source=None):
    default = loaded(model_config, "auto")
    assert_same(loaded(model_config, source=source), default)
