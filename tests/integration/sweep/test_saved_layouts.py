"""Each model of transformers that has conversions loads both layouts of `save_pretrained`."""

import copy

import pytest
import torch
import transformers
from transformers import initialization
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

import shardload
from shrunk_models import MAX_VALUES, shrunk_config

TASKS = ("", "FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_OBJECT_DETECTION_")
FEWEST_LOADED = 150


def classes_with_conversions():
    chosen = {}
    for task in TASKS:
        for model_type, names in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").items():
            name = names if isinstance(names, str) else names[0]
            if any(map(get_checkpoint_conversion_mapping, (model_type, name))):
                chosen[model_type] = name  # Of a trunk and a model with a head, the latter.
    return chosen


def random_model(model_type, name):
    """None if its config cannot be shrunk."""
    try:
        kind, config = getattr(transformers, name), shrunk_config(model_type)
        if kind.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        with torch.device("meta"), initialization.no_init_weights():
            model = kind._from_config(config)
    except Exception:
        return None
    if not isinstance(config, kind.config_class) or model.num_parameters() > MAX_VALUES:
        return None
    model.to_empty(device="cpu").tie_weights()
    for tensor in model.state_dict().values():
        tensor.uniform_(0.1, 1) if tensor.is_floating_point() else tensor.fill_(1)
    return model


def transformers_loads(model, folder):
    """Shrinking can break what a conversion assumes, such as equal sizes of Q, K and V."""
    try:
        _, info = type(model).from_pretrained(folder, output_loading_info=True)
    except Exception:
        return False
    return not info["missing_keys"]


@pytest.mark.filterwarnings("ignore")
def test_both_layouts_load(tmp_path):
    torch.manual_seed(0)
    loaded, failures = 0, []
    for model_type, name in classes_with_conversions().items():
        if (model := random_model(model_type, name)) is None:
            continue
        expected = model.state_dict()
        for original in (True, False):
            model.save_pretrained(tmp_path, save_original_format=original)
            other = copy.deepcopy(model)
            for tensor in other.state_dict().values():
                tensor.zero_()
            try:
                report = shardload.load_model(other, tmp_path)
            except shardload.CheckpointError as error:
                if transformers_loads(model, tmp_path):
                    failures.append(f"{name}, original={original}: {error}")
                break
            filled = {k: t for k, t in other.state_dict().items() if k not in report.skipped}
            wrong = [
                key for key, tensor in filled.items() if not torch.equal(tensor, expected[key])
            ]
            failures += [f"{name}, original={original}: {key} differs" for key in wrong[:1]]
        else:
            loaded += 1
    print(f"{loaded} models load both layouts")
    assert not failures
    assert loaded >= FEWEST_LOADED
