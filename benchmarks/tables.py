"""Each table is a function that yields its heading and then its rows. Its docstring is the caption."""

import torch

from benchmarks import (
    embeddings,
    gpu,
    gradients,
    iterations,
    low_memory,
    muon,
    others,
    processes,
    reductions,
    sharded,
    small_state,
    steps,
    trainer,
)

_USUAL = (
    *(steps.step, steps.clip_step, steps.scaled_step, steps.bfloat16, steps.one_thread, steps.limit),
    *(gradients.clip, gradients.zero, gradients.sparse),
    *(embeddings.embeddings, embeddings.table_size, embeddings.mostly_zero, embeddings.recommender),
    *(iterations.iteration, iterations.late, iterations.after_backward),
    *(others.unfused, others.own_code, low_memory.precision, low_memory.backward, sharded.sharded, gpu.gpu_host),
    *(small_state.state_bits, small_state.state_bits_peer, small_state.state_memory),
    reductions.reductions,
    muon.muon,
    *(others.operations, others.memory, processes.first, processes.scaling, processes.leaks),
    *((gpu.gpu_step, gpu.gpu_loop, gpu.gpu_clip) if torch.cuda.is_available() else ()),
)
USUAL = [table.__name__ for table in _USUAL]

# These compile for minutes, download a model, or need transformers, peft or torchao.
_OTHERS = steps.slow_peers, iterations.whole_runs, trainer.around_step, small_state.state_errors
TABLES = {table.__name__: table for table in (*_USUAL, *_OTHERS)}
