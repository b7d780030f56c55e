"""What a real run needs: schedules, checkpointed layers, dynamic sampling, warnings, and TRL's names."""

import asyncio
import functools
import json
import subprocess
import sys

import pyarrow as pa
import pytest
import tiny_models
import torch
from gradients import assert_same, make_trainer, of_steps
from harness import invoke
from pyarrow import parquet
from test_train import assert_same_run, rows
from transformers import AutoTokenizer, get_scheduler

from grpo_debug import data
from grpo_debug.train import TrainError, config, schedule, train
from grpo_debug.train.tasks import text


def rare(completion_ids):
    return [float(ids[0] in (2, 3)) for ids in completion_ids]


def dead(completions):
    return [0.0] * len(completions)


def silent(completions):
    return [None] * len(completions)


def wordy(completions):
    return [-30.0 * len(text) for text in completions]


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_the_schedule_is_that_of_transformers(kind):
    made = config.make({"task": "bandit", "steps": 6, "epochs": 2, "lr_schedule": kind, "warmup_steps": 3})
    optimizer = torch.optim.SGD([torch.zeros(1)], made.lr)
    theirs = get_scheduler(kind.replace("constant", "constant_with_warmup"), optimizer, 3, 12)
    for update in range(12):
        assert schedule.rate(made, update) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("name", "more"),
    [("llama", {}), ("llama", {"packing": False}), ("gpt2", {"lora_rank": 2}), ("qwen2", {"epochs": 2})],
)
def test_checkpointed_layers_give_the_same_gradient_from_less_memory(tiny, name, more):
    found = []
    for is_on in (False, True):
        trainer, kept = make_trainer(tiny_models.settings(tiny(name), gradient_checkpointing=is_on, **more)), []

        def keep(tensor, kept=kept):
            kept.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            found.append((of_steps(trainer)[0], sum(kept)))
    assert_same(found[0][0], found[1][0])
    assert found[1][1] < found[0][1] / 2


def test_redrawn_groups_give_the_gradient_of_their_own_samples(tiny):
    settings = tiny_models.settings(tiny("llama"), reward=rare, kl_coef=0, aggregation="token", prompts_per_step=6)
    before = make_trainer(settings).step()[0]
    trainer, untouched = (
        make_trainer({**settings, "dynamic_sampling": 20}),
        make_trainer({**settings, "packing": False}),
    )
    step, kept = trainer.step, []
    trainer.step = lambda: kept.append(step()) or kept[-1]
    (gradient,), (row,) = of_steps(trainer, 1)
    assert (row["tied_share"], row["reward"]) == (0, before["reward"])
    assert row["redrawn"] >= 6 * before["tied_share"] > 0

    batch = kept[0][1].batch
    earned = torch.tensor(rare(batch.tokens.tolist())).view(6, 4)
    advantages = ((earned - earned.mean(1, keepdim=True)) / (earned.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    (-(untouched.policy.score(batch, 1.0).logp * advantages).sum() / batch.mask.sum()).backward()
    assert_same(gradient[None], torch.cat([weight.grad.flatten() for weight in untouched.parameters.values()])[None])


def test_they_all_survive_a_resume_bit_for_bit(tiny, tmp_path):
    def reward(completion_ids, trainer_state):
        assert trainer_state.global_step != breaks_at
        return rare(completion_ids)

    more = {"lr_schedule": "cosine", "warmup_steps": 3, "dynamic_sampling": 2, "gradient_checkpointing": True}
    settings = tiny_models.settings(tiny("llama"), reward=reward, steps=5, epochs=2, dual_clip=1.3, **more)
    breaks_at = 3
    with pytest.raises(TrainError, match="AssertionError"):
        train(out=tmp_path / "broken", **settings)
    breaks_at = None
    with pytest.raises(TrainError, match="decays over 5 steps"):
        train(out=tmp_path / "broken", resume=True, **settings | {"steps": 9})
    train(out=tmp_path / "broken", resume=True, **settings)
    rates = [row["lr"] for row in train(out=tmp_path / "whole", **settings).metrics]
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert rates[0] < rates[1] > rates[2] > rates[4] > 0


@pytest.mark.parametrize(
    ("other", "symptom"), [(dead, "dead-reward"), (silent, "reward-missing"), (wordy, "reward-drowned"), (rare, None)]
)
def test_a_reward_that_teaches_nothing_is_warned_of_early_and_at_the_end(tiny, tmp_path, caplog, other, symptom):
    settings = tiny_models.settings(tiny("llama"), steps=6, lr=1e-4)
    run = train(out=tmp_path, **settings | {"reward": [settings["reward"], other]})
    for said in (caplog.messages, run.warnings):
        assert [other.__name__ in words and f"({symptom})" in words for words in said] == [True] * bool(symptom)


def test_the_samples_hold_the_gold_answer_and_each_reward(tiny, tmp_path):
    (tmp_path / "data.csv").write_text("prompt,correct_score\na b,41\nc,42\n")
    settings = tiny_models.settings(tiny("llama"), steps=2, data=tmp_path / "data.csv", reward=[rare, wordy])
    best = train(out=tmp_path / "run", **settings).samples[0]
    assert best["reward"] == best["rewards/rare"] + best["rewards/wordy"]
    page = (tmp_path / "run/report.html").read_text()
    assert f"{best['gold/correct_score']} (int)" in page
    assert '"wordy"' in page


def test_a_run_on_a_csv_resumes_with_the_answers_that_it_began_with(tiny, tmp_path, monkeypatch):
    def reward(completion_ids, answer):
        given.update(answer)
        return rare(completion_ids)

    (tmp_path / "data.csv").write_text("prompt,answer\na,2.300\nb,5\nTotal,7.3\n")
    settings, given = tiny_models.settings(tiny("llama"), data=tmp_path / "data.csv", reward=reward), set()
    with monkeypatch.context() as released:
        released.setattr(data, "read", lambda path, *_, read=data.read: read(path, as_released=True))
        train(out=tmp_path / "run", steps=1, **settings)
    train(out=tmp_path / "run", steps=2, resume=True, **settings)
    assert given == {2.3, 5.0, 7.3}


def test_partials_keep_their_names_and_async_rewards_run_side_by_side(tiny, tmp_path):
    async def waits(completions, value):
        await asyncio.wait_for(barrier.wait(), 10)
        return [value] * len(completions)

    barrier, rewards = asyncio.Barrier(2), [functools.partial(waits, value=value) for value in (1, 2)]
    row = train(out=tmp_path, **tiny_models.settings(tiny("llama"), steps=1, reward=rewards)).metrics[0]
    assert (row["rewards/waits_1"], row["rewards/waits_2"]) == (1, 2)


def test_a_reply_is_parsed_as_trl_parses_it(tiny):
    from trl.chat_template_utils import parse_response

    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    prompt, reply = tokenizer(["m c n", "a c d b f g <eos>"])["input_ids"]
    assert text._parsed(tokenizer, prompt, reply) is None
    fields = {"reasoning_content": {"open": "a", "close": "b", "content": "text"}, "content": {"content": "text"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "n", "fields": fields}
    message = text._parsed(tokenizer, prompt, reply)
    assert message == parse_response(tokenizer, reply, prefix=prompt)
    assert message["reasoning_content"] == "c d"


def test_the_flags_of_trl(tiny, tmp_path):
    folder = tiny("llama")
    (tmp_path / "run.toml").write_text("max_steps = 100\nlearning_rate = 1e-3\nlr_scheduler_type = 'linear'\n")
    flags = "--max-steps 4 --num_generations=4 --beta 0 --max-completion-length 5 --num_iterations 2 --epsilon 0.1"
    flags += " --per_device_train_batch_size 4 --gradient_accumulation_steps 3 --loss_type dr_grpo --use_cpu"
    flags += " --scale_rewards False --logging_steps 10 --report_to none --gradient_checkpointing"
    paths = [
        "--model_name_or_path",
        folder,
        "--dataset_name",
        folder / "prompts.jsonl",
        "--output_dir",
        tmp_path / "run",
    ]
    paths += ["--reward_funcs", f"{folder}/rewards.py:early", "--config", tmp_path / "run.toml"]
    invoke("train", *flags.split(), *paths)
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    expected = {"steps": 2, "group_size": 4, "kl_coef": 0, "max_new_tokens": 5, "epochs": 2, "prompts_per_step": 3}
    expected |= {"clip_low": 0.1, "clip_high": 0.1, "aggregation": "fixed_length", "advantage_scale": "none"}
    expected |= {"lr": 1e-3, "lr_schedule": "linear", "gradient_checkpointing": True, "device": "cpu"}
    assert {name: settings[name] for name in expected} == expected
    assert len(rows(tmp_path / "run/metrics.jsonl")) == 2


def test_a_config_of_trl_grpo(tiny, tmp_path, caplog):
    prompts = [json.loads(line) for line in (tiny("llama") / "prompts.jsonl").read_text().splitlines()]
    (tmp_path / "set/data").mkdir(parents=True)
    for split in ("train", "test"):
        parquet.write_table(
            pa.Table.from_pylist((prompts * 4)[:4]), tmp_path / f"set/data/{split}-00000-of-00001.parquet"
        )
    (tmp_path / "mine.py").write_text(
        "def when(prompts, trainer_state):\n    return [trainer_state.epoch] * len(prompts)"
    )
    (tmp_path / "grpo.yaml").write_text(
        f"model_name_or_path: {tiny('llama')}\ndataset_name: set\nreward_funcs:\n- mine.when\nlearning_rate: 1e-3\n"
        "use_peft: true\nlora_r: 2\nnum_generations: 4\nmax_completion_length: 3\nnum_train_epochs: 1.5\n"
        "per_device_train_batch_size: 8\nwarmup_ratio: 0.5\neval_strategy: steps\neval_steps: 9\nrun_name: mine\n"
        "report_to:\n- none\nhub_model_id: null\nmax_steps: -1\n"
    )
    run = train(config=tmp_path / "grpo.yaml", out=tmp_path / "run")
    assert ([row["reward"] for row in run.metrics], len(run.evaluations)) == ([0, 0.5, 1], 2)
    assert [row["lr"] for row in run.metrics] == [0, 5e-4, 1e-3]
    adapter = json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (2, 32)
    assert "For TRL's, add: --lr_scheduler_type linear --beta 0 --loss_type dapo\n" in caplog.text


def test_a_recipe_runs_unchanged(tiny, tmp_path, caplog):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text((tiny("llama") / "prompts.jsonl").read_text())
    (tmp_path / "recipe.yaml").write_text(
        f"model_name_or_path: {tiny('llama')}\nmodel_revision: main\ndataset_name: set\noutput_dir: {tmp_path}/run\n"
        f"reward_funcs: {tiny('llama')}/rewards.py:early\ndo_eval: false\nhub_model_id: mine\nreport_to: [wandb]\n"
        "gradient_checkpointing_kwargs:\n  use_reentrant: false\nsave_strategy: epoch\nlearning_rate: 1.0e-3\n"
        "lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs:\n  min_lr_rate: 0.2\nmax_completion_length: 3\n"
        "use_peft: true\nlora_dropout: 0.05\nlora_target_modules: [q_proj, v_proj]\n"
    )
    flags = ["train", "--config", tmp_path / "recipe.yaml", "--max_steps", "1", "--max_steps", "2"]
    assert f"are in {tmp_path}/run" in invoke(*flags).output
    assert [row["lr"] for row in rows(tmp_path / "run/metrics.jsonl")] == pytest.approx([1e-3, 6e-4])
    adapter = json.loads((tmp_path / "run/adapter_config.json").read_text())
    assert sorted(adapter["target_modules"]) == ["q_proj", "v_proj"]
    assert "Nothing is reported to wandb" in caplog.text
    assert "lora_dropout = 0.05 is not applied" in caplog.text
    invoke(*flags, "--resume_from_checkpoint", "true")
    assert (
        "LoRA cannot be added"
        in invoke(*flags, "--lora_target_modules", "nope", "--output_dir", tmp_path / "b", status=2).output
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_vllm", "TRL's use_vllm = True is not offered here"),
        ("--min_p 0.1 --fsdp", "min_p is a setting of TRL's that this trainer lacks. Leave it out.\nfsdp is"),
        ("--min_p 0.1 --colour red", "Leave it out.\nThere is no setting 'colour'"),
        ('--lr_scheduler_kwargs {"power":2}', "may hold `min_lr_rate` alone"),
        ("--num_train_epochs 2", "beside the data to pass over"),
        ("--eval_data a --reward b:c d:e", "d:e follows no flag that takes it"),
        ("--steps 2 --max-steps 3", "steps and max_steps both set steps"),
        ("--per_device_train_batch_size 12", "no whole number of groups of 8"),
        ("--num-generation 4", "Did you mean num_generations?"),
        ("--beta", "must be a number"),
        ("sequence", "Name one task"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_named(flags, message):
    assert message in invoke("train", "bandit", *flags.split(), status=2).output


def test_a_command_loads_no_other():
    program = "import sys\nfrom grpo_debug.cli import app\n"
    program += "app(['logs', '--help'], standalone_mode=False)\nprint(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert "grpo_debug.cli.logs" in loaded
    assert not {"grpo_debug.cli.check", "grpo_debug.cli.drill", "grpo_debug.drill", "torch"} & {*loaded}
