"""A hand-written loop on a Hugging Face model: a chat template, two stop ids, a second turn, LoRA and Accelerate."""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP, STOPS = 6, [1, 15]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(sys.argv[1]), LoraConfig(r=4, task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model, optimizer = accelerator.prepare(model, optimizer)
precision = torch.autocast("cpu", torch.bfloat16, enabled=False)


def turn(ids, seen):
    with precision:
        longer = model.generate(ids, attention_mask=seen, do_sample=True, top_k=0, max_new_tokens=5, eos_token_id=STOPS)
    stops = torch.isin(longer[:, ids.shape[1] :], torch.tensor(STOPS)).long()
    return longer, (stops.cumsum(1) - stops == 0).long()


def score(ids, seen):
    with precision:
        logits = model(ids, attention_mask=seen, position_ids=(seen.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
    return logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


for _ in range(30):
    chats = [[{"role": "user", "content": text}] for text in ("a b", "c d e f", "g", "h i j") for _ in range(GROUP)]
    prompt = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    model.eval()
    ids, drawn = turn(prompt["input_ids"], prompt["attention_mask"])
    seen = torch.cat([prompt["attention_mask"], drawn], 1)
    trained = torch.cat([0 * prompt["attention_mask"], drawn], 1)
    # a second turn
    rewards = torch.tensor([float((row[own > 0] < 6).float().mean()) for row, own in zip(ids, trained, strict=True)])
    groups = rewards.view(-1, GROUP)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    with torch.no_grad(), model.disable_adapter():
        reference = score(ids, seen)
    model.train()
    for rows in torch.arange(len(ids)).chunk(2):
        with accelerator.accumulate(model):
            logp = score(ids[rows], seen[rows])
            gap = reference[rows] - logp
            tokens = -(logp - logp.detach()).exp() * advantages[rows] + 0.05 * (gap.exp() - gap - 1)
            loss = 2 * (tokens * trained[rows, 1:]).sum() / trained.sum()
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
