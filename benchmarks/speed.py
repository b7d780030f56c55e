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
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Workload:
    prompt: str
    new_tokens: int
    steps: int = 2  # that are timed
    speed: float = 0.0  # the targets against TRL
    memory: float = float("inf")
    lora_rank: int = 0
    threads: int = 1

    @property
    def prompts(self):
        return [self.prompt.format(thing) for thing in THINGS]


RAGGED = CHAT.format("Describe a {0} in one sentence.")
WORKLOADS = {
    "A": Workload(STORY, 32, speed=4.0, memory=0.5),
    "B": Workload(RAGGED, 96, steps=4, speed=2.2),  # more steps, as their lengths vary
    "C": Workload(CHAT.format("What is a {0} used for?"), 96, speed=1.6),  # little to share, and no early stop
    "D": Workload(RAGGED, 96, lora_rank=16),
    "E": Workload(RAGGED, 96, threads=2),
}


def noise(completions, **_):
    """Costs nothing, and never ties."""
    return [zlib.crc32(f"{number}{text}".encode()) / 2**32 for number, text in enumerate(completions)]


def ours(workload, steps, folder):
    from grpo_debug.train import train

    data = folder / "prompts.json"
    data.write_text(json.dumps([{"prompt": prompt} for prompt in workload.prompts]))
    sizes = {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": workload.new_tokens, "steps": steps}
    sizes["lora_rank"] = workload.lora_rank
    result = train(model=MODEL, data=data, reward=noise, out=folder / "run", kl_coef=KL, lr=LR, device="cpu", **sizes)
    return [(row["step_time"], row["length_mean"]) for row in result.metrics]


def trl(workload, steps, folder):
    from datasets import Dataset
    from peft import LoraConfig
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
        max_completion_length=workload.new_tokens,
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
    data, rank = Dataset.from_dict({"prompt": workload.prompts}), workload.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None
    trainer = GRPOTrainer(MODEL, noise, config, data, callbacks=[Clock()], peft_config=lora)
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history if "completions/mean_length" in row]
    return list(zip(seconds, lengths, strict=True))


def measure(side, workload):
    with tempfile.TemporaryDirectory() as folder:
        rows = side(workload, WARM_UP + workload.steps, Path(folder))[WARM_UP:]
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
    prompt = len(AutoTokenizer.from_pretrained(MODEL)(workload.prompts[0])["input_ids"])
    # Sampling, the reference, and the policy forward and backward: twice, but once past frozen weights.
    passes = 4 if workload.lora_rank else 5
    fed, drawn = PROMPTS * (prompt + GROUP * (length - 1)), PROMPTS * GROUP * length
    operations = passes * 2 * (fed * body + drawn * model.lm_head.weight.numel())
    torch.set_num_threads(workload.threads)
    square, times = torch.randn(2048, 2048), []
    for _ in range(8):
        started = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - started)
    return prompt, operations / (2 * 2048**3 / min(times))


def in_a_process(side, name):
    environment = {**os.environ, "OMP_NUM_THREADS": str(WORKLOADS[name].threads)}
    done = subprocess.run(
        [sys.executable, __file__, name, "--side", side], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        sys.exit(done.stderr)
    found = json.loads(done.stdout.splitlines()[-1])
    words = "{seconds:5.1f} s a step, {gigabytes:.2f} GB, {length:.1f} tokens a completion".format(**found)
    print(f"{name} {side:4}: {words}", flush=True)
    return found


def meets_its_targets(name, count):
    workload, pairs = WORKLOADS[name], [(in_a_process("ours", name), in_a_process("trl", name)) for _ in range(count)]
    speed = statistics.median(them["seconds"] / us["seconds"] for us, them in pairs)
    memory = statistics.median(us["gigabytes"] / them["gigabytes"] for us, them in pairs)
    prompt, least = bound(workload, pairs[0][0]["length"])
    share = least / statistics.median(us["seconds"] for us, _ in pairs)
    holds = speed >= workload.speed and memory <= workload.memory
    print(
        f"{name}: {speed:.2f} times TRL's speed in {memory:.1%} of its memory; prompts of {prompt} tokens; "
        f"the matrix products need {least:.1f} s, {share:.0%} of our step{'' if holds else '  FALLS SHORT'}",
        flush=True,
    )
    return holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--pairs", type=int, help="by default 3, and 1 for a workload with no target")
    parser.add_argument("--side", choices=["ours", "trl"], help="measure one side alone, and print JSON")
    args = parser.parse_args()
    if args.side:
        return print(json.dumps(measure(globals()[args.side], WORKLOADS[args.workloads[0]])))
    print(f"{platform.machine()}, {os.cpu_count()} cores")
    results = [meets_its_targets(name, args.pairs or (3 if WORKLOADS[name].speed else 1)) for name in args.workloads]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
