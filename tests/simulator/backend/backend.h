// Gives a CPU build of PyTorch its `cuda` devices, on top of the simulated driver.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "../driver/runtime.h"

namespace sim {

using at::Tensor;

// ---- device.cpp

c10::Allocator *device_allocator();
bool is_pinned(const void *address);

// Makes the host wait for a device's current stream.
void wait_for(c10::Device device, const std::string &cause);

// ---- tensors.cpp

// Within its scope, operations on CPU tensors go straight to their kernels, whatever modes the thread is in.
struct PlainDispatch {
    c10::impl::ForceDispatchKeyGuard guard{
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
};

// A CPU tensor over the same memory, for a task. It does not keep the memory from being freed, so `uses` notes it.
Tensor host_view(const Tensor &tensor, Blocks &uses);

// A CPU tensor with the same layout and memory of its own, which holds a copy of the values or zeros.
Tensor host_twin(const Tensor &tensor, bool with_values);

// A tensor on a device, with no values yet, and with the strides of `model` if those leave no gaps.
Tensor empty_like_on(c10::Device device, const Tensor &model);

// Submits a copy between two dense tensors, one of them or both on a device.
Tensor &copy(Tensor &to, const Tensor &from, bool non_blocking);

void resize_to_match(const Tensor &tensor, const Tensor &model);

// ---- sparse.cpp

// Whether an operation on sparse tensors only arranges their indices and values, on whatever device those are.
bool is_structural(const std::string &name);

Tensor sparse_host_twin(const Tensor &tensor);
Tensor sparse_upload(c10::Device device, const Tensor &host);
void sparse_overwrite(const Tensor &tensor, const Tensor &host);

}  // namespace sim
