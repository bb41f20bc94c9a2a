"""Trains a small transformers DeepSeek-V4 on packed documents, with `Trainer` and our attention."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from documents import add_paths, draw_stretches, make_folder, read_documents

import c128_inductor as c128


def small_model(on_gpu: bool) -> transformers.DeepseekV4ForCausalLM:
    """A layer of each type. The fast kernels need heads of 128 channels."""
    width = 256 if on_gpu else 64
    layer_types = [
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ]
    config = transformers.DeepseekV4Config(
        vocab_size=256,
        hidden_size=width,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        num_attention_heads=8 if on_gpu else 2,
        head_dim=width // 2,
        partial_rotary_factor=0.5,
        q_lora_rank=width // 2,
        o_groups=2,
        o_lora_rank=width // 2,
        index_n_heads=8,
        index_head_dim=width // 2,
        index_topk=16,
        mlp_layer_types=["moe"] * len(layer_types),
        moe_intermediate_size=width,
        n_routed_experts=2,
        num_experts_per_tok=1,
        hc_mult=2,
        hc_sinkhorn_iters=4,
    )
    return transformers.DeepseekV4ForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_paths(parser)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", type=Path, help="a folder for `save_pretrained`")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    documents = read_documents(parser, arguments.paths)
    if arguments.save:
        make_folder(parser, arguments.save)

    transformers.set_seed(0)
    on_gpu = torch.cuda.is_available()
    model = c128.hf.patch(small_model(on_gpu))
    drawn = draw_stretches(documents, 4 * arguments.steps + 16, 4096 if on_gpu else 400)
    stretches = [{"input_ids": list(stretch)} for stretch in drawn]

    with tempfile.TemporaryDirectory() as scratch:
        options = transformers.TrainingArguments(
            scratch,
            max_steps=arguments.steps,
            per_device_train_batch_size=4,
            learning_rate=5e-3,
            bf16=on_gpu,
            dataloader_pin_memory=on_gpu,
            prediction_loss_only=True,
            save_strategy="no",
        )
        collator = transformers.DataCollatorWithFlattening()  # one row, whose positions restart
        trainer = transformers.Trainer(model, options, collator, stretches[16:], stretches[:16])
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(f"loss      {before:.3f} -> {after:.3f} nats a byte")
    prompt = torch.tensor([list(b"import ")], device=model.device)
    print(f"sample    {bytes(model.generate(prompt, max_new_tokens=40)[0].tolist())!r}")
    if arguments.save:
        model.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
