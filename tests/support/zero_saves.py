"""ZeRO checkpoints without DeepSpeed. `make test-deepspeed` has its own reader confirm them."""

from collections import OrderedDict

import torch


def save_zero(model, root, stage, ranks, frozen=(), paddings=False):
    """Returns the step's folder. Matrices and vectors are two groups, as for weight decay."""
    folder = root / "global_step7"
    folder.mkdir(parents=True)
    (root / "latest").write_text(folder.name)
    weights = {name: value.detach() for name, value in model.named_parameters()}
    trained = {name: value for name, value in weights.items() if name not in frozen}
    groups = [{n: v for n, v in trained.items() if (v.dim() > 1) == wide} for wide in (True, False)]
    names = {id(value): name for name, value in model.named_parameters()}
    every = dict(model.named_parameters(remove_duplicate=False))
    for rank in range(ranks):

        def share(value, unit=1, rank=rank):
            flat = value.flatten()
            padded = torch.nn.functional.pad(flat, (0, -len(flat) % (unit * ranks)))
            return padded.view(ranks, -1)[rank].clone()

        state = {"zero_stage": stage, "optimizer_state_dict": {"exp_avg": torch.ones(5000)}}
        state_dict = model.state_dict(keep_vars=True)
        held = {name: value.detach() for name, value in state_dict.items() if id(value) in names}
        module = {name: value.bfloat16() for name, value in held.items()}
        if stage == 3:
            flats = [torch.cat([share(value) for value in group.values()]) for group in groups]
            state |= {"partition_count": ranks, "fp32_flat_groups": flats}
            module = {name: torch.empty(0) for name in held}
        else:
            gaps = [[-v.numel() % 8 * paddings for v in group.values()] for group in groups]
            flats = []
            for group, own in zip(groups, gaps, strict=True):
                pairs = zip(group.values(), own, strict=True)
                whole = torch.cat([torch.nn.functional.pad(v.flatten(), (0, n)) for v, n in pairs])
                part = share(whole, unit=2)
                flats.append(part[: max(len(whole) - rank * len(part), 0)].clone())
            state |= {"partition_count": [ranks] * 2, "single_partition_of_fp32_groups": flats}
            state |= {"param_alignment_paddings": gaps} if paddings else {}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": state}, folder / f"bf16_{stem}_optim_states.pt")
        described = {
            "module": OrderedDict(model.state_dict()) | module,
            "buffer_names": [name for name, _ in model.named_buffers()],
            "param_shapes": [OrderedDict((n, v.shape) for n, v in g.items()) for g in groups],
            "frozen_param_shapes": OrderedDict((name, weights[name].shape) for name in frozen),
            "frozen_param_fragments": {
                name: share(weights[name]) if stage == 3 else weights[name] for name in frozen
            },
            "shared_params": {n: names[id(v)] for n, v in every.items() if n not in weights},
        }
        torch.save(described, folder / f"{stem if stage == 3 else 'mp_rank_00'}_model_states.pt")
    return folder
