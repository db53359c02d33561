// Makes, resizes and copies dense tensors on a device.
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "backend.h"

namespace sim {
namespace {

using c10::IntArrayRef, std::optional;

constexpr c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::CUDA);

Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<c10::Device> device,
             optional<bool> pins, optional<c10::MemoryFormat> format) {
    TORCH_CHECK(!pins.value_or(false), "Only dense CPU tensors can be pinned");
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_generic(sizes, device_allocator(), ON_DEVICE, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                     optional<c10::Device> device, optional<bool>) {
    c10::OptionalDeviceGuard guard(device);
    return at::detail::empty_strided_generic(sizes, strides, device_allocator(), ON_DEVICE,
                                             c10::dtype_or_default(dtype));
}

// A tensor of zeros that has no memory.
Tensor zero_tensor(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
                   optional<c10::Device> device, optional<bool>) {
    Tensor nothing = empty(0, dtype, {}, device, {}, {});
    auto keys = ON_DEVICE | c10::DispatchKeySet(c10::DispatchKey::ZeroTensor);
    auto zeros = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(nothing.storage()), keys, nothing.dtype());
    zeros.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    zeros.storage().set_nbytes(zeros.nbytes());
    return zeros;
}

void resize_storage(c10::StorageImpl *storage, size_t size) {
    c10::DeviceGuard guard(storage->device());
    c10::DataPtr data = device_allocator()->allocate(size);
    device_allocator()->copy_data(data.get(), storage->data(), std::min(size, storage->nbytes()));
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(size);
}

void grow_storage(const Tensor &tensor) {
    size_t size =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
    if (size > tensor.storage().nbytes()) resize_storage(tensor.storage().unsafeGetStorageImpl(), size);
}

const Tensor &resize(const Tensor &tensor, IntArrayRef sizes, optional<c10::MemoryFormat> format) {
    if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    grow_storage(tensor);
    return tensor;
}

Tensor &set_to_nothing(Tensor &tensor) {
    return tensor.set_(empty(0, tensor.scalar_type(), {}, tensor.device(), {}, {}).storage(), 0, {0}, {});
}

void record_tensor_stream(Tensor &tensor, c10::Stream stream) {
    record_stream(tensor.storage().data(), find_stream(stream.device_index(), stream.id()));
}

bool has_pinned_storage(const Tensor &tensor) { return is_pinned(tensor.storage().data()); }

}  // namespace

Tensor host_view(const Tensor &tensor, Blocks &uses) {
    void *data = tensor.storage().mutable_data();
    if (auto block = block_at(data)) uses.push_back(block);
    size_t size = tensor.storage().nbytes();
    TORCH_CHECK(data || !tensor.numel(), "CUDA error: the tensor's storage has been freed");
    c10::Storage storage(c10::Storage::use_byte_size_t(), size, c10::DataPtr(data, c10::kCPU));
    auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                         tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
}

Tensor host_twin(const Tensor &tensor, bool with_values) {
    Tensor twin = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    if (size_t size = twin.storage().nbytes()) {
        TORCH_CHECK(tensor.storage().data(), "CUDA error: the tensor's storage has been freed");
        with_values ? std::memcpy(twin.data_ptr(), tensor.const_data_ptr(), size)
                    : std::memset(twin.data_ptr(), 0, size);
    }
    twin._set_conj(tensor.is_conj());
    twin._set_neg(tensor.is_neg());
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) twin.unsafeGetTensorImpl()->set_wrapped_number(true);
    return twin;
}

Tensor empty_like_on(c10::Device device, const Tensor &model) {
    if (!model.is_non_overlapping_and_dense()) return empty(model.sizes(), model.scalar_type(), {}, device, {}, {});
    return empty_strided(model.sizes(), model.strides(), model.scalar_type(), {}, device, {});
}

void resize_to_match(const Tensor &tensor, const Tensor &model) {
    if (tensor.sizes() == model.sizes()) return;
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides());
    grow_storage(tensor);
}

Tensor &copy(Tensor &to, const Tensor &from, bool non_blocking) {
    PlainDispatch plain;
    TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
    if (to.is_meta() || !to.numel()) return to;
    const Tensor &on_device = from.is_cuda() ? from : to, &other = from.is_cuda() ? to : from;
    Stream *stream = current_stream(on_device.get_device());
    bool is_pageable = other.is_cpu() && !has_pinned_storage(other);
    TORCH_CHECK(!is_pageable || !stream->capture,
                "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned");
    if (other.is_cpu() && !non_blocking) note_wait("a blocking copy");

    Blocks uses;
    // CUDA reads pageable memory during the call, and pinned memory when the copy runs.
    Tensor source = is_pageable && from.is_cpu() ? host_twin(from, true) : host_view(from, uses);
    Tensor target = host_view(to, uses);
    source = source.expand(to.sizes());
    Stream *peer = other.is_cuda() ? current_stream(other.get_device()) : stream;
    wait(stream, record(peer));
    auto run = [=] {
        PlainDispatch plain;
        target.copy_(source);
    };
    submit(stream, {"a copy", run, uses});
    wait(peer, record(stream));
    if (other.is_cuda()) return to;

    record_stream(other.storage().data(), stream);
    if (!non_blocking || (is_pageable && to.is_cpu())) finish(record(stream));
    return to;
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("_efficientzerotensor", zero_tensor);
    library.impl("resize_", resize);
    library.impl("set_", set_to_nothing);
    library.impl("copy_", copy);
    library.impl("record_stream", record_tensor_stream);
}

// ---- For Python

extern "C" void sim_resize_storage(c10::StorageImpl *storage, size_t size) { resize_storage(storage, size); }

}  // namespace sim
