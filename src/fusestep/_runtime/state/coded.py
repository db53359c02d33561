"""8-bit state as users see it: a tensor that is decoded when it is read, and encoded when it is written."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fusestep._backends.aten.blocks import block_count
from fusestep._backends.aten.tensors import dense_of, outline
from fusestep._compiler.frontend.slots import PerElement, operand_of
from fusestep._compiler.frontend.tracer import Tracer
from fusestep._compiler.ir import PARAM, Graph
from fusestep._compiler.passes.block_codes import BLOCK_CODES, BLOCK_SIZES, BlockCode
from fusestep._runtime import execution
from fusestep._runtime.distributed.shards import locals_of
from fusestep._runtime.planning import plan_lists, signature_of
from fusestep._torch_internals.subclasses import tree_map_only, wrapper_like, written_by


class Decoding(Tensor):
    """A tensor that is stored in another form. An operation runs on a decoded copy, which is stored if it changed."""

    description: ClassVar = "8-bit state"

    @property
    def whole(self) -> "Decoding":
        """The tensor that holds its values: itself, unless it is a view."""
        return self

    def within(self, whole: Tensor) -> Tensor:
        """Returns the same view of a tensor that is laid out as `whole` is."""
        return whole

    def decoded(self) -> Tensor:
        """Returns its values in an ordinary tensor."""
        raise NotImplementedError

    def store(self, values: Tensor) -> None:
        """Overwrites its values."""
        raise NotImplementedError

    def holding(self, values: Tensor) -> "Decoding":
        """Returns a tensor of this kind with other values, of any shape."""
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is self:  # as it is when a model is moved to where it is
            return
        new = self.holding(values)
        # As in PyTorch, earlier views keep the old values: code may have set one aside, to assign it back.
        views = [view for view in vars(self).pop("_views", {}).values() if view.source is self]
        old = self.holding(self.decoded()) if views else self
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        vars(self).update(vars(new))
        for view in views:
            view.follow(old)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in operation.tags:
            raise RuntimeError(f"{operation} cannot reshape {args[0].whole.description} in place: assign a new tensor")
        if operation.is_view:
            # In inference mode, operations that only may give a view, such as `to`, arrive whole.
            result = operation.decompose(*args, **kwargs)
            return _views(operation, args, kwargs) if result is NotImplemented else result

        copies: dict[int, Tensor] = {}

        def plain(tensor: Decoding) -> Tensor:
            if id(tensor.whole) not in copies:
                copies[id(tensor.whole)] = tensor.whole.decoded()
            return tensor.within(copies[id(tensor.whole)])

        result = operation(*tree_map_only(Decoding, plain, args), **tree_map_only(Decoding, plain, kwargs))
        written = written_by(operation, args, kwargs)
        for whole in {id(x.whole): x.whole for x in written if isinstance(x, Decoding)}.values():
            whole.store(copies[id(whole)])
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    # These do not go through ATen.

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.decoded()!r})"

    def __format__(self, format_spec: str) -> str:
        return format(self.decoded(), format_spec) if self.dim() == 0 else super().__format__(format_spec)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.decoded()


class CodedTensor(Decoding):
    """State that is kept as a byte for each element and a grid for each block. C finds those two by their names."""

    codes: Tensor  # a DTensor if the parameter is one
    grids: Tensor  # always of this rank's elements

    def __new__(cls, codes: Tensor, grids: Tensor, dtype: torch.dtype) -> "CodedTensor":
        """`dtype` is the parameter's."""
        self = wrapper_like(cls, codes, torch.float32 if dtype is torch.float16 else dtype, codes.device)
        self.codes, self.grids = codes, grids
        return self

    def decoded(self) -> Tensor:
        return decode(self, self.dtype)

    def store(self, values: Tensor) -> None:
        new = encode(values, self.code, self.codes)
        for old, value in zip(locals_of([self.codes, self.grids]), locals_of(new), strict=True):
            old.copy_(value)

    def holding(self, values: Tensor) -> "CodedTensor":
        return CodedTensor(*encode(values, self.code, values), self.dtype)

    @property
    def code(self) -> BlockCode:
        """The code that its tensors are in."""
        return BLOCK_CODES[self.codes.dtype, block_size_of(self.codes, self.grids)]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.codes.nbytes + self.grids.nbytes

    def share_memory_(self) -> "CodedTensor":
        self.codes.share_memory_()
        self.grids.share_memory_()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "CodedTensor":
        return CodedTensor(copy.deepcopy(self.codes, memo), copy.deepcopy(self.grids, memo), self.dtype)


class CodedView(Decoding):
    """A view of such a tensor, as of some rows. It repeats the operation that made it on each decoded copy."""

    source: Decoding
    operation: Callable[[Tensor], Tensor]

    def __new__(cls, source: Decoding, operation: Callable[[Tensor], Tensor], like: Tensor) -> "CodedView":
        self = wrapper_like(cls, like, like.dtype, source.device)
        self.operation = operation
        self.follow(source)
        return self

    def follow(self, source: Decoding) -> None:
        """Makes it a view of this tensor, which lists it in case its `data` is assigned."""
        self.source = source
        vars(source).setdefault("_views", WeakValueDictionary())[id(self)] = self

    def holding(self, values: Tensor) -> "CodedView":
        whole = self.whole.holding(values)
        return CodedView(whole, lambda tensor: tensor, whole)

    @property
    def whole(self) -> Decoding:
        return self.source.whole

    def within(self, whole: Tensor) -> Tensor:
        return self.operation(self.source.within(whole))

    def decoded(self) -> Tensor:
        return self.within(self.whole.decoded())


def _views(operation: Any, args: Any, kwargs: Any) -> Any:
    """Returns the view that an operation makes, or the list of them."""
    source, whole = args[0], args[0].whole

    def apply(tensor: Tensor, index: int | None = None) -> Any:
        result = operation(tensor, *args[1:], **kwargs)
        return result if index is None else result[index]

    shapes = apply(source.within(torch.empty_strided(whole.shape, whole.stride(), dtype=whole.dtype, device="meta")))
    if isinstance(shapes, Tensor):
        return CodedView(source, apply, shapes)
    return [CodedView(source, partial(apply, index=index), like) for index, like in enumerate(shapes)]


@torch.no_grad()
def decode(state: CodedTensor, dtype: torch.dtype) -> Tensor:
    """Returns the values that codes stand for. bfloat16 holds them exactly."""
    values = torch.empty_like(state.codes, dtype=dtype)
    _run(_graphs(state.code)[0], values, state.codes, state.grids)
    return values


@torch.inference_mode(False)
@torch.no_grad()
def encode(values: Tensor, code: BlockCode, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the nearest codes, in the layout of `like`, and their grids."""
    values = values.decoded() if isinstance(values, Decoding) else dense_of(values) if values.is_sparse else values
    codes = torch.empty_like(like.codes if isinstance(like, CodedTensor) else like, dtype=code.dtype)
    local, values = locals_of([codes, values])
    if (values.stride(), values.device) != (local.stride(), local.device) or not values.is_floating_point():
        values = torch.empty_like(local, dtype=torch.float32).copy_(values.resolve_neg())
    grids = local.new_empty(block_count(local.numel(), code.block_size), dtype=torch.int32)
    _run(_graphs(code)[1], values, local, grids)
    return codes, grids


def block_size_of(codes: Tensor, grids: Tensor) -> int:
    """Returns the size of block for which there are so many grids, or 0 if there is none."""
    count = locals_of([codes])[0].numel()
    return next((size for size in BLOCK_SIZES if grids.shape == (block_count(count, size),)), 0)


def follows_layout(codes: Tensor, param: Tensor) -> bool:
    """Returns whether codes lie in memory in their parameter's order, which blocks follow."""
    codes, param = locals_of([codes, param])
    pairs = zip(codes.shape, codes.stride(), outline(param).stride(), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in pairs)


def _run(graph: Graph, *tensors: Tensor) -> None:
    execution.run(plan_lists(signature_of(graph), [[tensor] for tensor in locals_of(tensors)]))


@cache
def _graphs(code: BlockCode) -> tuple[Graph, Graph]:
    """Returns the graphs that decode and encode, on values, codes and grids."""
    tracer = Tracer()
    stored = [operand_of(key, slot) for key, slot in code.slots("", PerElement()).items()]
    encoded = code.encode_nearest(tracer.load(PARAM))
    return (
        tracer.graph([PARAM, *stored], (), {PARAM: code.decode(*map(tracer.load, stored))}),
        tracer.graph([PARAM, *stored], (), dict(zip(stored, encoded, strict=True))),
    )
