"""Our trainer against TRL's, on SmolLM2-135M-Instruct. Each runs alone, in a process of its own."""

import argparse
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 2  # steps; memory still grows in the second, the first with Adam's state in place
PROMPTS, GROUP, KL, LR = 2, 8, 0.04, 1e-6
STORY = (
    "The {0} stood at the edge of the town, where the road bent towards the hills. Nobody had lived there for years, "
    "yet every morning the shutters were open and every evening they were closed again. The children said that it was "
    "the wind, and the baker said that it was a cousin from the city, but neither explained the smoke from the chimney "
    "or the clean step. One day in late autumn, the new teacher walked up to the {0}, knocked twice, and"
)
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
THINGS = ["mill", "barn", "tower", "school", "farm", "bridge", "library", "cabin"]
WORKLOADS = {  # the prompt, the new tokens, and the targets for speed and memory against TRL
    "A": (STORY, 32, 4.0, 0.5),
    "B": (CHAT.format("Describe a {0} in one sentence."), 96, 2.0, None),
    "C": (CHAT.format("What is a {0} used for?"), 96, 0.0, None),  # our worst case: little to share, and no early stop
}


def noise(completions, **_):
    """Costs nothing, and never ties."""
    return [zlib.crc32(f"{number}{text}".encode()) / 2**32 for number, text in enumerate(completions)]


def ours(prompts, new_tokens, steps, folder):
    from grpo_debug.train import train

    data = folder / "prompts.json"
    data.write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    sizes = {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": new_tokens, "steps": steps}
    result = train(model=MODEL, data=data, reward=noise, out=folder / "run", kl_coef=KL, lr=LR, device="cpu", **sizes)
    return [(row["step_time"], row["length_mean"]) for row in result.metrics]


def trl(prompts, new_tokens, steps, folder):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    seconds = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.started)

    config = GRPOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=PROMPTS * GROUP,
        num_generations=GROUP,
        max_completion_length=new_tokens,
        beta=KL,
        learning_rate=LR,
        max_steps=steps,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    data = Dataset.from_dict({"prompt": prompts})
    trainer = GRPOTrainer(MODEL, noise, config, data, callbacks=[Clock()])
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    return list(zip(seconds, lengths, strict=True))


def measure(side, workload, steps):
    template, new_tokens, *_ = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as folder:
        rows = side([template.format(thing) for thing in THINGS], new_tokens, WARM_UP + steps, Path(folder))[WARM_UP:]
    seconds, lengths = zip(*rows, strict=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": statistics.fmean(seconds), "length": statistics.fmean(lengths), "gigabytes": peak / 1e9}


def bound(workload, length):
    """The seconds that a step's matrix products take at the best rate that this machine's BLAS reaches."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    body = sum(layer.weight.numel() for layer in model.model.modules() if isinstance(layer, torch.nn.Linear))
    prompt = len(AutoTokenizer.from_pretrained(MODEL)(WORKLOADS[workload][0].format(THINGS[0]))["input_ids"])
    # Five passes' worth: sampling, the reference, and the policy forward and (twice) backward. Each prompt once.
    fed, drawn = PROMPTS * (prompt + GROUP * (length - 1)), PROMPTS * GROUP * length
    operations = 5 * 2 * (fed * body + drawn * model.lm_head.weight.numel())
    square, times = torch.randn(2048, 2048), []
    for _ in range(8):
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return prompt, operations / (2 * 2048**3 / min(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="timed, after the warm-up")
    parser.add_argument("--threads", default="1")
    parser.add_argument("--side", choices=["ours", "trl"], help="measure one side alone, and print JSON")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = args.threads
    if args.side:
        return print(json.dumps(measure(globals()[args.side], args.workloads[0], args.steps)))

    print(f"{platform.machine()}, {args.threads} of {os.cpu_count()} cores, mean of {args.steps} steps")
    missed = False
    for workload in args.workloads:
        found = {}
        for side in ("ours", "trl"):
            options = ["--side", side, "--steps", str(args.steps), "--threads", args.threads]
            done = subprocess.run([sys.executable, __file__, workload, *options], capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            found[side] = json.loads(done.stdout.splitlines()[-1])
            print(
                "{} {:4}: {seconds:5.1f} s a step, {gigabytes:.2f} GB, {length:.1f} tokens a completion".format(
                    workload, side, **found[side]
                )
            )
        us, them = found.values()
        speed, memory = them["seconds"] / us["seconds"], us["gigabytes"] / them["gigabytes"]
        prompt, least = bound(workload, us["length"])
        print(
            f"{workload}: {speed:.2f} times TRL's speed in {memory:.0%} of its memory; prompts of {prompt} tokens; "
            f"the matrix products need {least:.1f} s, {least / us['seconds']:.0%} of our step",
            flush=True,
        )
        *_, wanted_speed, wanted_memory = WORKLOADS[workload]
        missed |= speed < wanted_speed or memory > (wanted_memory or memory)
    return missed


if __name__ == "__main__":
    sys.exit(main())
