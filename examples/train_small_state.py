"""Trains the small GPT, or fine-tunes a pretrained model, with each `state_bits` and several seeds."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from gpt import CONTEXT, GPT, TEXT
from matplotlib.figure import Figure
from torch import Tensor, nn

import fusestep

STYLES = {None: ("C0", "-"), 16: ("C1", "--"), 8: ("C3", ":")}  # for each `state_bits`


class Pretrained(nn.Module):
    def __init__(self, name: str, lora_rank: int | None) -> None:
        super().__init__()
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(name)
        if lora_rank:
            import peft

            self.model = peft.get_peft_model(self.model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens).loss


def train(
    make: Callable[[], nn.Module], tokens: Tensor, args: argparse.Namespace, seed: int, state_bits: int | None
) -> tuple[list[float], float]:
    """The training losses, and the final loss on text that was held out. The seed picks all that is random."""
    torch.manual_seed(seed)
    model, split = make().train(), len(tokens) * 9 // 10
    windows, held_out = tokens[:split].unfold(0, CONTEXT + 1, 1), tokens[split:].unfold(0, CONTEXT + 1, CONTEXT + 1)
    if args.muon_lr:  # only Muon's momentum is small
        matrices, others = fusestep.optim.MuonAdamW.split(model)
        groups = [matrices | {"state_bits": state_bits}, others]
        optimizer = fusestep.optim.MuonAdamW(groups, args.lr, muon_lr=args.muon_lr, max_grad_norm=1.0)
    else:
        optimizer = fusestep.optim.AdamW(model.parameters(), args.lr, max_grad_norm=1.0, state_bits=state_bits)
    losses = []
    for _ in range(args.steps):
        loss = model(windows[torch.randint(len(windows), (args.batch,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, model.eval()(held_out[:: max(len(held_out) // (8 * args.batch), 1)]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder. Default: the small GPT")
    parser.add_argument("--lora", type=int, metavar="RANK", help="trains only adapters of that model")
    parser.add_argument("--muon-lr", type=float, help="trains with MuonAdamW, at this rate for Muon")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=1e-3, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE", default="out/state-bits.png", help="default: %(default)s")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.seeds) < 1:
        parser.error("--steps, --batch and --seeds must be at least 1")

    tokens = list(TEXT)
    if args.model:
        import transformers

        tokens = transformers.AutoTokenizer.from_pretrained(args.model)(TEXT.decode(), verbose=False)["input_ids"]

    def make() -> nn.Module:
        return Pretrained(args.model, args.lora) if args.model else GPT(CONTEXT)

    figure, smoothing = Figure(figsize=(7, 3.5), layout="constrained"), args.steps // 10 + 1
    axes = figure.subplots()
    for seed in range(args.seeds):
        for state_bits, (color, style) in STYLES.items():
            losses, held_out = train(make, torch.tensor(tokens), args, seed, state_bits)
            print(f"seed {seed}, state_bits={state_bits}: held-out loss {held_out:.4f}", flush=True)
            smooth = [statistics.fmean(losses[: end + 1][-smoothing:]) for end in range(len(losses))]
            axes.plot(smooth, style, color=color, linewidth=1, label=None if seed else f"{state_bits=}")
    title = f"MuonAdamW, muon_lr={args.muon_lr}" if args.muon_lr else f"AdamW, lr={args.lr}"
    axes.set(title=f"{title}, {args.seeds} seeds", xlabel="iteration", ylabel="training loss")
    axes.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot)
    print(f"The plot is in {args.plot}")


if __name__ == "__main__":
    main()
