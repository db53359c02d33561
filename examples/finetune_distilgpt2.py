"""Fine-tunes distilgpt2 on a text with Hugging Face's Trainer, as it is and with fusestep, and compares the two."""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import transformers

import fusestep

MODEL = "distilbert/distilgpt2"
CONTEXT = 64


def fine_tune(model_name: str, rows: list[dict], steps: int, with_fusestep: bool) -> tuple[list[float], float]:
    """The loss at each step, and the seconds that training took."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            weight_decay=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            dataloader_pin_memory=False,
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        if with_fusestep:
            fusestep.take_over(trainer)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: the documentation that ships with Python")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=20, help="in each run (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=1, help="how often the two take turns (default: %(default)s)")
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: cannot read {args.text}: {error}")
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
    pieces = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT + 1, CONTEXT)]
    if not pieces or min(args.steps, args.rounds) < 1:
        parser.error(f"the text needs at least {CONTEXT} tokens, and --steps and --rounds must be at least 1")
    rows = [{"input_ids": piece, "labels": piece} for piece in pieces]

    runs = [fine_tune(args.model, rows, args.steps, ours) for _ in range(args.rounds) for ours in (False, True)]
    (theirs, _), (ours, _) = runs[:2]
    slow, fast = (sum(seconds for _, seconds in runs[side::2]) for side in (0, 1))
    print(f"\n{'':10}{'stock':>10}{'fusestep':>10}")
    print(f"{'last loss':10}{theirs[-1]:10.4f}{ours[-1]:10.4f}")
    print(f"{'seconds':10}{slow:10.1f}{fast:10.1f}{slow / fast:8.2f}x as fast")
    print(f"largest difference in loss: {max(abs(a - b) for a, b in zip(theirs, ours, strict=True)):.6f}")


if __name__ == "__main__":
    main()
