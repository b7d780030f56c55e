"""`grpo-debug train`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from grpo_debug.cli import terminal, train_flags
from grpo_debug.cli.terminal import option
from grpo_debug.cli.train_display import Display
from grpo_debug.outcomes import INTERRUPTED


def train(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="[bandit|sequence]", help="A built-in task.")] = None,
    model: Annotated[str | None, option("A Hugging Face causal LM.", metavar="NAME_OR_FOLDER")] = None,
    data: Annotated[
        str | None, option("JSON Lines, JSON, CSV, Parquet or a saved dataset, with a `prompt`.", metavar="FILE")
    ] = None,
    reward: Annotated[
        list[str] | None, option("A function with TRL's signature. May be repeated.", metavar="FILE.py:FUNCTION")
    ] = None,
    reward_weights: Annotated[list[float] | None, option("One for each --reward. [1]", "--reward-weight")] = None,
    eval_data: Annotated[str | None, option("Held-out prompts to evaluate on.", metavar="FILE")] = None,
    out: Annotated[Path | None, option("A new folder for the logs, checkpoint and model.", metavar="DIR")] = None,
    resume: Annotated[bool, option("Continue the run in --out.", "--resume")] = False,
    config: Annotated[
        Path | None, option("A TOML or YAML file of settings; flags override it.", metavar="FILE")
    ] = None,
    preset: Annotated[str | None, option("grpo, dr_grpo, dapo, gspo, cispo, rloo or ppo. [grpo]")] = None,
    steps: Annotated[int | None, option("Rollouts to train on. [100]")] = None,
    prompts_per_step: Annotated[int | None, option("Over all processes. [4]")] = None,
    group_size: Annotated[int | None, option("Samples for each prompt. [8]")] = None,
    max_new_tokens: Annotated[int | None, option("The longest completion. [64]")] = None,
    max_prompt_tokens: Annotated[int | None, option("A longer prompt is an error. [1024]")] = None,
    temperature: Annotated[float | None, option("For sampling and scoring alike. [1]")] = None,
    kl_coef: Annotated[float | None, option("0 turns the reference off. [the preset's; 0.04 for grpo]")] = None,
    lr: Annotated[float | None, option("AdamW's learning rate. [1e-5; 1e-4 with LoRA]")] = None,
    seed: Annotated[int | None, option("[0]")] = None,
    epochs: Annotated[int | None, option("Passes over each rollout. [1]")] = None,
    minibatches: Annotated[int | None, option("Optimizer steps in each pass. [1]")] = None,
    micro_batch_tokens: Annotated[int | None, option("Lower it to save memory; the gradient stays. [1024]")] = None,
    lora_rank: Annotated[int | None, option("Train LoRA adapters of this rank, not all the weights.")] = None,
    device: Annotated[str | None, option("auto, cpu, cuda or mps. [auto]")] = None,
    precision: Annotated[str | None, option("float32, or bfloat16 by autocast. [float32]")] = None,
    eval_every: Annotated[int | None, option("Steps between evaluations. [20]")] = None,
    checkpoint_every: Annotated[int | None, option("Steps between checkpoints. [20]")] = None,
    tensorboard: Annotated[bool | None, option("Also log to DIR/tensorboard.", "--tensorboard")] = None,
) -> None:
    """Train with GRPO or a variant: on a built-in task, or a Hugging Face model on your own data.

    The built-in tasks need no download, and have their own defaults for the steps, sizes and learning rate.

    Every setting of a config file is a flag too, and so are TRL's names for them, such as --max-steps,
    --num-generations, --learning-rate, --beta and --max-completion-length.

    Exit status: 0 done; 2 wrong call or bad input; 130 interrupted.
    """
    from grpo_debug.train import TrainError, session

    given = {name: value for name, value in context.params.items() if value not in ((), [], None)}
    given = {name: value for name, value in given.items() if name not in ("words", "resume", "config")}
    given |= train_flags.settings_of(words or [])
    try:
        with Display() as display:
            result = session.run(given, config, resume, display.show)
    except TrainError as error:
        terminal.fail(str(error))
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    display.conclude(result)
