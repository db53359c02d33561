// Sparse tensors on a device. Their indices and values are dense tensors there.
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>

#include "backend.h"

namespace sim {
namespace {

// The indices, and last the values.
std::vector<Tensor> parts_of(const Tensor &tensor) {
    if (tensor.is_sparse()) return {tensor._indices(), tensor._values()};
    if (tensor.layout() == c10::kSparseCsr || tensor.layout() == c10::kSparseBsr)
        return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
}

template <class Function> Tensor with_parts(const Tensor &tensor, Function convert) {
    auto parts = parts_of(tensor);
    for (Tensor &part : parts) part = convert(part);
    auto options = parts.back().options().layout(tensor.layout());
    if (tensor.is_sparse())
        return at::_sparse_coo_tensor_unsafe(parts[0], parts[1], tensor.sizes(), options, tensor.is_coalesced());
    return at::_sparse_compressed_tensor_unsafe(parts[0], parts[1], parts[2], tensor.sizes(), options);
}

}  // namespace

bool is_structural(const std::string &name) {
    static const std::set<std::string> names = {
        "aten::_sparse_coo_tensor_with_dims",
        "aten::_sparse_coo_tensor_with_dims_and_tensors",
        "aten::empty",
        "aten::empty_like",
        "aten::zeros",
        "aten::clone",
        "aten::copy_",
        "aten::copy_sparse_to_sparse_",
        "aten::_indices",
        "aten::_values",
        "aten::indices",
        "aten::values",
        "aten::_nnz",
        "aten::zero_",
        "aten::crow_indices",
        "aten::col_indices",
        "aten::ccol_indices",
        "aten::row_indices",
        "aten::sparse_dim",
        "aten::dense_dim",
        "aten::_dimI",
        "aten::_dimV",
        "aten::is_coalesced",
        "aten::_coalesced_",
        "aten::sparse_resize_",
        "aten::sparse_resize_and_clear_",
        "aten::resize_as_sparse_",
    };
    return names.contains(name);
}

Tensor sparse_host_twin(const Tensor &tensor) {
    return with_parts(tensor, [](const Tensor &part) { return host_twin(part, true); });
}

Tensor sparse_upload(c10::Device device, const Tensor &host) {
    return with_parts(host, [&](const Tensor &part) {
        Tensor there = empty_like_on(device, part);
        return copy(there, part, true);
    });
}

void sparse_overwrite(const Tensor &tensor, const Tensor &host) {
    auto old_parts = parts_of(tensor), new_parts = parts_of(host);
    if (tensor.sizes() == host.sizes() && old_parts.back().sizes() == new_parts.back().sizes()) {
        for (size_t i = 0; i < old_parts.size(); i++)
            if (!host_twin(old_parts[i], true).equal(new_parts[i])) copy(old_parts[i], new_parts[i], true);
    } else {
        TORCH_CHECK(tensor.is_sparse(), "The simulator cannot resize a compressed sparse tensor");
        auto *impl = static_cast<at::SparseTensorImpl *>(tensor.unsafeGetTensorImpl());
        new_parts = parts_of(sparse_upload(tensor.device(), host));
        impl->raw_resize_(host.sparse_dim(), host.dense_dim(), host.sizes());
        impl->set_indices_and_values_unsafe(new_parts[0], new_parts[1]);
    }
    if (tensor.is_sparse()) tensor._coalesced_(host.is_coalesced());
}

}  // namespace sim
