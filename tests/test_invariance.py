"""What must not change the gradient: the fast path and its shortcuts, micro-batches, and the number of processes."""

import json
import subprocess
from dataclasses import replace

import gradients
import pytest
import tiny_models
import torch
from gradients import assert_same, make_trainer, of_steps
from harness import TORCHRUN
from safetensors.torch import load_file
from transformers import DynamicCache

from grpo_debug.train import rollouts
from grpo_debug.train.policies import caches, head, hf, reuse
from grpo_debug.train.policies.base import Sampler

REUSE = {"epochs": 2, "minibatches": 3, "temperature": 0.8}


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llama", {}),
        ("llama", {"preset": "ppo"}),
        ("llama", {"lora_rank": 2}),
        ("llama", {"max_new_tokens": 1, "group_size": 16}),
        ("wide", {"minibatches": 1}),
        ("qwen2", {}),
        ("gpt2", {}),
        ("gpt2", {"lora_rank": 2}),
    ],
)
def test_the_fast_and_the_plain_path_agree(tiny, name, more):
    settings = tiny_models.settings(tiny(name), **REUSE | more)
    fast, plain = make_trainer(settings), make_trainer({**settings, "packing": False})
    assert (type(fast.policy), type(plain.policy)) == (hf.PackedLM, hf.PlainLM)
    (ours, rows), (expected, plain_rows) = of_steps(fast), of_steps(plain)
    assert_same(ours, expected)
    assert [row["reward"] for row in rows] == [row["reward"] for row in plain_rows]
    assert rows[-1]["kl"] > 0
    assert max(row["ratio_gap"] for row in rows + plain_rows) < 1e-4


@pytest.mark.parametrize("name", ["window", "capped", "alibi", "recurrent"])
def test_an_architecture_that_cannot_be_packed_falls_back(tiny, name, caplog):
    trainer = make_trainer(tiny_models.settings(tiny(name)))
    assert type(trainer.policy) is hf.PlainLM
    assert "cannot be packed" in caplog.text
    assert trainer.step()[0]["ratio_gap"] < 1e-4


def test_a_cache_that_disagrees_is_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setattr(DynamicCache, "get_seq_length", lambda *_, **__: 0)  # every token is then at position 0
    trainer = make_trainer(tiny_models.settings(tiny("gpt2"), packing=False))
    assert "cannot sample through its cache" in caplog.text
    assert trainer.step()[0]["ratio_gap"] < 1e-4


def test_a_window_that_the_run_never_fills_is_packed(tiny, tmp_path):
    (tmp_path / "short.jsonl").write_text('{"prompt": "a"}')
    settings = tiny_models.settings(tiny("window"), data=tmp_path / "short.jsonl", max_new_tokens=2)
    assert type(make_trainer(settings).policy) is hf.PackedLM


@pytest.mark.parametrize("preset", ["grpo", "dr_grpo", "dapo", "ppo"])
@pytest.mark.parametrize("budget", [1, 17])
def test_micro_batches(tiny, preset, budget):
    settings = tiny_models.settings(tiny("llama"), preset=preset, **REUSE)
    assert_same(
        of_steps(make_trainer(settings))[0], of_steps(make_trainer({**settings, "micro_batch_tokens": budget}))[0]
    )


def test_the_limits_on_memory(tiny, monkeypatch):
    settings = tiny_models.settings(tiny("llama"))
    expected = of_steps(make_trainer(settings))[0]
    monkeypatch.setattr(head, "MOST_LOGITS", 100)
    monkeypatch.setattr(reuse, "MOST_BYTES", 50_000)
    assert_same(of_steps(make_trainer(settings))[0], expected)


def test_skipping_tied_groups():
    settings = {"task": "bandit", "preset": "dapo", "group_size": 2, "prompts_per_step": 16}
    skipping, rows = of_steps(make_trainer(settings))
    assert 0 < rows[0]["tied_share"] < 1
    assert_same(skipping, of_steps(make_trainer({**settings, "kl_coef": 1e-12}))[0])


def test_row_order_and_padding(tiny):
    trainer = make_trainer(tiny_models.settings(tiny("gpt2")))
    batch = rollouts.collect(trainer.task, trainer.config, trainer.ranks, 0).batch
    weights, order = torch.randn(batch.tokens.shape), torch.randperm(len(batch.rows)).tolist()
    junk = torch.nn.functional.pad(batch.tokens.masked_fill(~batch.mask, 5), (0, 3), value=7)

    def gradient(batch, weights):
        total = (trainer.policy.score(batch, 1.0).logp[:, :6] * weights).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(total, list(trainer.parameters.values()))])[
            None
        ]

    assert_same(gradient(replace(batch, tokens=junk).select(order), weights[order]), gradient(batch, weights))


@pytest.mark.slow
def test_one_process_against_two(tiny, tmp_path):
    runs = {
        "grpo": {"task": "sequence", "advantage_scale": "batch"},
        "dapo": {"task": "sequence", "preset": "dapo", **REUSE},
        "ppo": {"task": "sequence", "preset": "ppo", **REUSE},
        "llama": tiny_models.settings(tiny("llama"), aggregation="token"),
        "redrawn": {"task": "bandit", "group_size": 2, "dynamic_sampling": 3},
    }
    subprocess.run([*TORCHRUN, gradients.__file__, json.dumps(runs)], cwd=tmp_path, check=True, timeout=300)
    first, second = (load_file(tmp_path / f"rank{rank}.safetensors") for rank in range(2))
    for name, settings in runs.items():
        assert torch.equal(first[name], second[name])
        assert_same(first[name], of_steps(make_trainer(settings))[0])


def test_the_sampler_follows_the_distribution():
    count, probabilities = 1000, torch.tensor([0.0, 0.1, 0.0, 0.6, 0.3, 0.0])
    sampler = Sampler((torch.arange(count)[:, None] + 0.5) / count, 0.5, ())
    tokens, _ = sampler.draw((probabilities.log() / 2).expand(count, -1), torch.arange(count), 0)
    assert tokens.bincount(minlength=6).tolist() == [0, 100, 0, 600, 300, 0]
    ends = Sampler(torch.tensor([[0.0], [1 - 2**-24]]), 1.0, ())
    assert ends.draw(probabilities.log().expand(2, -1), torch.arange(2), 0)[0].tolist() == [1, 4]


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_a_cache_that_shares_the_prompts_draws_the_same(tiny, name, monkeypatch):
    settings = tiny_models.settings(tiny(name), max_new_tokens=16)
    expected, rows = of_steps(make_trainer(settings))
    assert min(row["length_mean"] for row in rows) < 16  # so some rows finish early
    monkeypatch.setattr(caches, "_WORTH_SHARING", 1)
    trainer = make_trainer(settings)
    monkeypatch.delattr(caches, "RowCache")
    assert_same(of_steps(trainer)[0], expected)


def test_an_activation_in_place_does_not_spoil_the_kept_products(tiny):
    settings = tiny_models.settings(tiny("llama"))
    trainer = make_trainer(settings)
    for block in trainer.policy.blocks():
        block.mlp.act_fn = torch.nn.SiLU(inplace=True)
    assert_same(of_steps(trainer)[0], of_steps(make_trainer(settings))[0])
