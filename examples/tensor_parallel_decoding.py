"""Decodes with a language model whose layers are split over the ranks, and times a token.

    pip install transformers accelerate
    torchrun --standalone --nproc-per-node 3 examples/tensor_parallel_decoding.py
    torchrun --standalone --nproc-per-node 3 examples/tensor_parallel_decoding.py --backend gloo

Each token takes two small all_reduces in each layer. The number of ranks must divide the model's
key-value heads, of which the default model has three.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--backend", default="coterie")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--prompt", default="The three primary colours are")
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

dist.init_process_group(options.backend)
split = DistributedConfig(tp_size=dist.get_world_size())
model = AutoModelForCausalLM.from_pretrained(
    options.model, dtype=torch.float32, distributed_config=split
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
prompt = tokenizer(options.prompt, return_tensors="pt")

seconds = []
for _ in range(1 + options.rounds):  # The first warms up.
    dist.barrier()
    start = time.perf_counter()
    output = model.generate(
        **prompt, min_new_tokens=options.tokens, max_new_tokens=options.tokens, do_sample=False
    )
    seconds.append((time.perf_counter() - start) / options.tokens)

if dist.get_rank() == 0:
    print(tokenizer.decode(output[0]))
    print(f"{1000 * statistics.median(seconds[1:]):.0f} ms a token on {dist.get_backend()}")
dist.destroy_process_group()
