"""A tiny random FLUX.1 pipeline, with diffusers as the reference."""

import functools
import string

import torch

import shardload
from support import randomise

MODELS = ("transformer", "text_encoder", "text_encoder_2", "vae")


@functools.cache
def reference_pipeline():
    """Shared, so copy it before changing it. Its four heads split unevenly over three ranks."""
    import diffusers
    import transformers

    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = [*letters, "<|startoftext|>", "<|endoftext|>"]
    clip = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    t5 = transformers.T5Config(
        vocab_size=len(pieces) + 1,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        scaling_factor=1.5,
        shift_factor=0.1,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
        vae=_settled(vae, 1),
        text_encoder=_settled(transformers.CLIPTextModel(clip), 2),
        tokenizer=transformers.CLIPTokenizer(
            vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=77
        ),
        text_encoder_2=_settled(transformers.T5EncoderModel(t5), 3),
        tokenizer_2=transformers.T5Tokenizer(vocab=[(p, -1.0) for p in pieces], extra_ids=0),
        transformer=_settled(transformer, 4),
    )


def _settled(model, seed):
    """Random, and small enough that rounding errors do not grow from layer to layer."""
    with torch.no_grad():
        for parameter in randomise(model, seed).parameters():
            if parameter.dim() > 1:
                parameter.copy_(0.3 * (parameter - parameter.mean()))
    return model


def draw(pipeline, seed=0, **options):
    pipeline.set_progress_bar_config(disable=True)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    options = {"height": 16, "width": 16, "num_inference_steps": 2, **options}
    return pipeline(
        "a red fox", generator=generator, max_sequence_length=16, output_type="pt", **options
    ).images


def our_image(group, source, **options):
    """For `ranks.run`, or for a direct call with `group=None`."""
    return draw(shardload.from_pretrained(source, group=group, device="cpu", **options))


def weights_of(pipeline):
    """Every tensor, under the name that a pipeline's checkpoint has for it."""
    return {
        f"{component}.{name}": tensor
        for component in MODELS
        for name, tensor in getattr(pipeline, component).state_dict().items()
    }


def assert_same_weights(actual, expected, atol=0.0):
    torch.testing.assert_close(dict(actual), dict(expected), atol=atol, rtol=0)
