"""Writes `folders/` with the release's own `convert` and `merge`. The tests do not run it.

    python tests/loader/tools/released/write_folders.py PATH/TO/THE/RELEASE/bin/shardload

`expected.safetensors` has what transformers, peft and diffusers compute from the inputs.
"""

import copy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from safetensors.torch import save_file

FOLDERS = Path(__file__).parent.absolute() / "folders"
TOKENS = [1, 5, 7, 3, 10, 9, 0]


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0]


def image(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 8}
    generator = torch.Generator().manual_seed(0)
    return pipeline("ab", generator=generator, output_type="pt", **options).images.contiguous()


def _random(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(parameter.dim() == 1, 0.3)
    return model.eval()


def _llama(tied):
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=10,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=tied,
    )
    return _random(transformers.LlamaForCausalLM(config))


def _with_lora(model, folder, targets):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets)
    adapted = _random(peft.get_peft_model(copy.deepcopy(model), config))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=6,
        num_attention_heads=1,
        joint_attention_dim=4,
        pooled_projection_dim=4,
        axes_dims_rope=(2, 2, 2),
    )
    words = ["a", "b", "a</w>", "b</w>", "<|startoftext|>", "<|endoftext|>"]
    clip = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=4,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=2,
    )
    pieces = ["<pad>", "</s>", "<unk>", "▁", "a", "b"]
    t5 = transformers.T5Config(vocab_size=7, d_model=4, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_random(vae),
        text_encoder=_random(transformers.CLIPTextModel(clip)),
        tokenizer=transformers.CLIPTokenizer(
            vocab={word: n for n, word in enumerate(words)}, merges=[], model_max_length=77
        ),
        text_encoder_2=_random(transformers.T5EncoderModel(t5)),
        tokenizer_2=transformers.T5Tokenizer(vocab=[(p, -1.0) for p in pieces], extra_ids=0),
        transformer=_random(transformer),
    )


def _write_all(program, inputs):
    expected = {}

    def write(name, result, arguments):
        expected[name] = result
        command = [program, *arguments.split(), "--output", FOLDERS / name]
        subprocess.run(command, cwd=inputs, check=True)

    plain, tied = _llama(tied=False), _llama(tied=True)
    plain.save_pretrained(inputs / "single")
    plain.save_pretrained(inputs / "sharded", max_shard_size="1KB")
    tied.save_pretrained(inputs / "tied")
    tied.config.save_pretrained(inputs / "torch")
    torch.save(tied.state_dict(), inputs / "torch/pytorch_model.bin")
    trained = {f"llm.{name}": tensor for name, tensor in plain.state_dict().items()}
    torch.save({"state_dict": trained, "epoch": 3}, inputs / "last.ckpt")
    rounded = copy.deepcopy(plain)
    rounded.load_state_dict({name: t.bfloat16() for name, t in plain.state_dict().items()})

    write("convert-single", logits(plain), "convert sharded")
    write("convert-sharded", logits(tied), "convert torch --max-shard-size 1KB")
    arguments = "convert last.ckpt --prefix llm. --config single --dtype bfloat16"
    write("convert-bfloat16", logits(rounded), arguments)

    adapted = logits(_with_lora(plain, inputs / "lora", ["q_proj", "down_proj"]))
    write("merge-single", adapted, "merge single --adapter lora")
    write("merge-sharded", adapted, "merge sharded --adapter lora")
    adapted = logits(_with_lora(tied, inputs / "tied-lora", ["v_proj"]))
    write("merge-torch", adapted, "merge torch --adapter tied-lora")
    adapted = logits(_with_lora(tied, inputs / "head-lora", ["lm_head"]))
    write("merge-untied", adapted, "merge tied --adapter head-lora")

    pipeline = _flux()
    pipeline.save_pretrained(inputs / "flux")
    write("convert-pipeline", image(pipeline), "convert flux")
    module, down, up = "transformer_blocks.0.attn.to_v", torch.randn(2, 6), torch.randn(6, 2)
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    save_file(factors, inputs / "flux.safetensors")
    pipeline.transformer.get_submodule(module).weight.data += up @ down
    write("merge-pipeline", image(pipeline), "merge flux --adapter flux.safetensors")
    save_file({name: t.clone() for name, t in expected.items()}, FOLDERS / "expected.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    shutil.rmtree(FOLDERS, ignore_errors=True)
    FOLDERS.mkdir()
    with tempfile.TemporaryDirectory() as inputs:
        _write_all(Path(sys.argv[1]).absolute(), Path(inputs))
