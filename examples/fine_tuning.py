"""Fine-tune on chat JSONL: tokenised once, filtered by length, packed, with loss on the answers.

    python examples/fine_tuning.py DIR --checkpoint run --kill-at 25
    python examples/fine_tuning.py DIR --checkpoint run

DIR has a `tokenizer.json`, and JSONL files whose lines are {"messages": [{"role": ..., "content":
...}, ...]}. With --make, it is first filled with a toy task, whose answer counts on from the last
number of the question.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import numpy as np
import resumable
import transformer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer import IGNORED, LENGTH

import jaxbatch as jb


def make_files(folder):
    folder.mkdir(parents=True, exist_ok=True)
    words = ["?", ":", "user", "assistant", *map(str, range(40))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    rng = np.random.default_rng(0)
    with open(folder / "chats.jsonl", "w") as file:
        for _ in range(3000):
            question = rng.integers(20, size=rng.integers(1, 5))
            turns = {
                "user": question,
                "assistant": question[-1] + np.arange(rng.integers(2, 30)) % 20,
            }
            messages = [{"role": k, "content": " ".join(map(str, x))} for k, x in turns.items()]
            print(json.dumps({"messages": messages}), file=file)


def tokenise(tokenizer, chat):
    """Each position's label is the next token, where that is part of an answer."""
    tokens, labels = [], []
    for message in chat["messages"]:
        role, content = (
            tokenizer.encode(text, add_special_tokens=False).ids
            for text in (f"\n{message['role']}:", f" {message['content']}")
        )
        tokens += role + content
        labels += [IGNORED] * len(role)
        labels += content if message["role"] == "assistant" else [IGNORED] * len(content)
    if len(tokens) > LENGTH:
        return None
    return {"tokens": np.int32(tokens), "labels": np.int32([*labels[1:], IGNORED])}


def count_correct(_, padded, params):
    batch, mask = padded
    counted = (batch["labels"] != IGNORED) & mask[:, None]
    correct = transformer.logits(params, batch).argmax(-1) == batch["labels"]
    return None, ((correct & counted).sum(), counted.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--make", action="store_true")
    resumable.add_arguments(parser, steps=60)
    args = parser.parse_args()
    if args.make:
        make_files(args.folder)

    key = jax.random.key(0)
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only a compiled one encodes.
        tokenizer = tokenizer.compile()
    chats = jb.datasets.load_jsonl(str(args.folder / "*.jsonl"))
    examples = jb.precompute(
        functools.partial(tokenise, tokenizer),
        chats,
        args.folder / "tokenised",
        ragged=["tokens", "labels"],
        progress=True,
    )
    print(f"kept {len(examples['tokens'])} of {len(chats)} chats")
    train, test = (
        jb.pack(part, LENGTH, key=key, fill={"labels": IGNORED}, lazy=True)
        for part in jb.split(key, examples, [0.9, 0.1])
    )
    state = transformer.new_state(key, tokenizer.get_vocab_size())
    state = resumable.train(jax.jit(transformer.train_step), state, jb.Loader(key, train, 32), args)
    _, (correct, counted) = jb.scan(
        count_correct, None, None, test, 64, remainder="pad", args=(state.params,)
    )
    print(f"accuracy: {correct.sum() / counted.sum():.4f}")


if __name__ == "__main__":
    main()
