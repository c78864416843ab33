"""A model of transformers on kernfold: SmolLM2 answers questions, and is fine-tuned on packed text with the fused loss.

Needs torch and transformers, and downloads 270 MB on first use.
"""

import inspect
import statistics
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernfold as kf
import kernfold.compat.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUESTIONS = ["What is the capital of France?", "Name the three primary colours of light, and nothing else."]
# The documents to learn are the first lines of some docstrings.
TEXTS = [inspect.getdoc(getattr(statistics, name)).splitlines()[0] for name in statistics.__all__]

kernfold.compat.transformers.register()


def load(implementation="kernfold"):
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=implementation, dtype=torch.float32)
    return model.to(DEVICE), AutoTokenizer.from_pretrained(MODEL, padding_side="left")


def answers(model, tokenizer, questions, count=12):
    """Return the greedily decoded tokens of each answer."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return model.generate(**inputs.to(DEVICE), max_new_tokens=count, do_sample=False)[:, inputs["input_ids"].shape[1] :]


def packed(tokenizer, texts):
    """Put the texts in one row. The positions restart with each, so no token sees another text."""
    documents = tokenizer(texts)["input_ids"]
    tokens = torch.tensor([[token for each in documents for token in each]], device=DEVICE)
    positions = torch.tensor([[at for each in documents for at in range(len(each))]], device=DEVICE)
    return tokens, positions, tokens.masked_fill(positions == 0, -100)


def fused_loss(model, tokens, positions, labels):
    """Return the mean cross-entropy, without storing the logits."""
    hidden = model.model(tokens, position_ids=positions, use_cache=False).last_hidden_state
    w = model.lm_head.weight
    return kf.linear_cross_entropy(hidden[:, :-1], w, labels[:, 1:], transpose_w=True, reduction="mean")


def fine_tune(model, tokenizer, steps, loss_of=fused_loss):
    """Return the loss at each step. Two batches of different lengths take turns."""
    optimizer, curve = torch.optim.SGD(model.train().parameters(), lr=5e-3), []
    for step in range(steps):
        loss = loss_of(model, *packed(tokenizer, TEXTS[step % 2 : 8 : 2]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


if __name__ == "__main__":
    model, tokenizer = load()
    answered = answers(model, tokenizer, [" ".join(sys.argv[1:])] if sys.argv[1:] else QUESTIONS)
    print(*tokenizer.batch_decode(answered, skip_special_tokens=True), sep="\n")
    curve = fine_tune(model, tokenizer, 4)
    print("losses:", *(f"{loss:.3f}" for loss in curve))
