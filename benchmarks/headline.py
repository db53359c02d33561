"""The README's table and chart, both from the records of `after_backward`."""

import json
from pathlib import Path

from benchmarks.layouts import FORMATS, Cells, Record, against, fastest_peer, own_time, spread_over
from benchmarks.races import OURS

MODELS = "policy network", "LoRA on GPT-2", "GPT-2"
RECORDED = "lora", "resnet50"
PEERS = {"default": "PyTorch", "foreach": "PyTorch", "fused": "fused=True"}  # where a label alone says too little


def _by_optimizer(records: list[Record]) -> dict[str, list[Record]]:
    """Returns each optimizer's records, from the smallest model to the largest."""
    rows: dict[str, list[Record]] = {}
    for record in records:
        if record["model"] in (*MODELS, "recommender"):
            rows.setdefault(record["optimizer"], []).append(record)
    return rows


def _cell(record: Record) -> str:
    times, peer = record["seconds"], fastest_peer(record["seconds"])
    return f"{own_time(times)}, **{against(times, peer)}** {PEERS.get(peer, peer)}" if peer else own_time(times)


def table(records: list[Record]) -> Cells:
    """The models that every optimizer trains. Bytes are the largest one's."""
    models = [model for model in MODELS if any(record["model"] == model for record in records)]
    rows = [
        [name, *map(_cell, own), FORMATS["bytes a parameter"](own[-1]["bytes a parameter"])]
        for name, own in _by_optimizer(records).items()
        if [record["model"] for record in own] == models
    ]
    return [["optimizer", *models, "bytes a parameter"], *rows]


def notes(tables: dict[str, list[Record]]) -> str:
    """Returns the sentences under the table. Those whose figures were not measured are left out."""
    text = "Each cell has the time to clip, step and zero after a real `backward()`, and how many times as fast that is"
    text += " as the fastest peer (the 8-bit peers are made for GPUs)."
    text += " Bytes count the weight, its gradient and the state, in float32."
    for row in tables.get("state_memory", []):
        if (row["weights"], row["precision"]) == ("bfloat16", "auto"):
            text += f" On bfloat16 weights, 8-bit AdamW needs {row['peak']:.1f}."
    for row in tables["after_backward"]:
        if row["model"] == "recommender" and (peer := fastest_peer(row["seconds"])):
            ratio = against(row["seconds"], peer)
            text += f" On a recommender's sparse tables, lazy AdamW is **{ratio}** as fast as {peer}."
    if gains := [f"{against(row['seconds'], 'fused')} ({row['model']})" for row in tables.get("iteration", [])]:
        text += f" Whole iterations, against AdamW with `fused=True`: {', '.join(gains)}."
    return text


def on_recording(records: list[Record]) -> str:
    """Returns the sentences above the table of other packages' optimizers."""
    _, *rows = spread_over("workload")(records)
    medians = " and ".join(
        f"{median} on {workload} ({count} names)" for workload, count, _, median, *_ in rows if workload in RECORDED
    )
    text = "[Other packages' optimizers](docs/any-optimizer.md) are recorded from their own code."
    text += f" For those of timm and pytorch_optimizer, the median gain is {medians}."
    return f"{text} Three of timm's on one transformer layer, against their own step and `torch.compile`:"


def chart_data(records: list[Record], is_loaded: bool) -> str:
    """Returns all that the chart shows, as JSON. The image carries it, so that a test can see that it is current."""
    groups = {}
    for name, own in _by_optimizer(records).items():
        races = [(record["model"], record["seconds"], fastest_peer(record["seconds"])) for record in own]
        bars = [(model, times[peer] / times[OURS], PEERS.get(peer, peer)) for model, times, peer in races if peer]
        groups[name] = {"bars": bars, "bytes": own[-1].get("bytes a parameter", 0)}
    return json.dumps({"groups": groups, "is_loaded": is_loaded})


def draw(records: list[Record], is_loaded: bool, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    data = chart_data(records, is_loaded)
    groups = json.loads(data)["groups"]
    colours = dict(zip((*MODELS, "recommender"), ("#9ecae1", "#4292c6", "#08519c", "#fd8d3c"), strict=True))
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    top, middles = 0.0, []
    for group in groups.values():
        middles.append(top + (len(group["bars"]) - 1) / 2)
        for model, ratio, peer in group["bars"]:
            speed.barh(top, ratio - 1, 0.9, left=1, color=colours[model])
            speed.text(max(ratio, 1), top, f" {ratio:.1f}× {peer}", va="center", fontsize=8)
            top += 1
        top += 0.6
    ratios = [ratio for group in groups.values() for _, ratio, _ in group["bars"]]
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if tick <= 2 * max(ratios, default=1)]
    speed.set_xscale("log")
    speed.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    speed.set_xlim(min(1, 0.9 * min(ratios, default=1)), 4 * max(ratios, default=1))
    speed.set_yticks(middles, list(groups))
    speed.set_ylim(top - 0.9, -0.7)
    speed.minorticks_off()
    title = "After backward(), on a CPU: times as fast as the fastest peer" + " (loaded machine)" * is_loaded
    speed.set_title(title, fontsize=10, loc="left")
    figure.legend(
        handles=[Patch(color=colour, label=model) for model, colour in colours.items()],
        loc="outside lower center",
        ncols=len(colours),
        fontsize=9,
        frameon=False,
    )
    sizes = memory.barh(middles, [group["bytes"] for group in groups.values()], 0.9, color="#969696")
    memory.bar_label(sizes, fmt=" %.1f", fontsize=8)
    memory.set(xticks=[], xmargin=0.3)
    memory.set_title("Bytes a parameter", fontsize=10, loc="left")
    memory.tick_params(left=False)
    speed.spines[["top", "right"]].set_visible(False)
    memory.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Description": data})
