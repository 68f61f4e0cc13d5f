"""The architectures that an older transformers computes or stores differently than today's.

Found by saving the sweep's models and their results with 5.27, and loading them with older
releases. Some of the differences are silent: in 5.17, RoFormer's decoder is not causal.
"""

import transformers

from shardload.loader.core.config import Settings

_RIGHT_SINCE = {
    (5, 19): """axk2 big_bird deepseek_v32 doge git glm5_next glm_moe_dsa inkling_mm_model
        inkling_text megatron-bert minimax_m3_vl qwen4_exp qwen4_exp_text rembert roformer""",
    (5, 25): """aya_vision cohere_compass cohere_compass_text cosmos3_edge fuyu hy_v4 longcat_flash
        mamba2 step3p7 video_llava vipllava""",
}


def review_release(config: Settings) -> None:
    installed = tuple(map(int, transformers.__version__.split(".")[:2]))
    for (major, minor), kinds in _RIGHT_SINCE.items():
        if installed < (major, minor) and config.get("model_type") in kinds.split():
            config.reject(
                "model_type",
                f"transformers has corrected this architecture since {transformers.__version__}; "
                f"upgrade it to {major}.{minor} or newer",
            )
