"""Functions from a graph to a graph, which add what no rule mentions: clipping, loss scaling, skipping, codecs."""
