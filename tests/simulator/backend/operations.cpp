// Runs every other PyTorch operation on a device, with its CPU kernel.
//
// A call must return tensors of the right shapes long before its task runs. So it is first rehearsed on zeros. If its
// result depends on the values, or it has sparse tensors, the stream is run instead, and the results are uploaded.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "backend.h"

namespace sim {
namespace {

using c10::IValue, c10::OperatorHandle, torch::jit::Stack;

uint64_t next_seed;

// Applies a function to each tensor in an argument or a result.
template <class Function> IValue map_tensors(const IValue &value, Function function) {
    if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
    if (!value.isList()) return value;
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list[i] = map_tensors(list.get(i), function);
    return list;
}

std::vector<Tensor> tensors_in(const IValue &value) {
    std::vector<Tensor> tensors;
    map_tensors(value, [&](const Tensor &tensor) { return tensors.emplace_back(tensor); });
    return tensors;
}

template <class Function> void for_each_pair(const IValue &first, const IValue &second, Function function) {
    auto firsts = tensors_in(first), seconds = tensors_in(second);
    for (size_t i = 0; i < firsts.size(); i++) function(firsts[i], seconds.at(i));
}

bool is_written(const c10::Argument &argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }
bool is_dense(const Tensor &tensor) { return tensor.layout() == c10::kStrided; }

// Calls a CPU kernel. A random one draws from the seed, so that it does not matter when it runs.
Stack call_on_host(const OperatorHandle &op, Stack stack, std::optional<uint64_t> seed) {
    PlainDispatch plain;
    if (!seed) return op.callBoxed(stack), stack;
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    auto restore = c10::make_scope_exit([&, state = generator.get_state()] { generator.set_state(state); });
    generator.set_current_seed(*seed);
    op.callBoxed(stack);
    return stack;
}

class Call {
public:
    Call(const OperatorHandle &op, Stack given) : op(op), schema(op.schema()), arguments(std::move(given)) {
        if (op.hasTag(at::Tag::nondeterministic_seeded)) seed = next_seed++;
        for (size_t i = 0; i < arguments.size(); i++) examine(schema.arguments()[i], arguments[i]);
    }

    Stack run() {
        if (needs_values()) wait_for(device, schema.name());
        else if (auto results = has_sparse ? std::nullopt : run_later()) return *results;
        return run_now();
    }

private:
    void examine(const c10::Argument &argument, IValue &value) {
        if (value.isDevice() && value.toDevice().is_cuda()) {
            value = c10::Device(c10::kCPU);
        } else if (value.isGenerator()) {
            seed = value.toGenerator().get<at::CPUGeneratorImpl>()->random64();
            value = IValue();
        }
        bool is_index = value.isOptionalTensorList() && argument.name() == "indices";
        for (const Tensor &tensor : tensors_in(value)) {
            has_sparse |= !is_dense(tensor);
            has_mask |= is_index && (tensor.scalar_type() == c10::kBool || tensor.scalar_type() == c10::kByte);
            bool may_be_on_host = is_index || !(tensor.dim() || is_written(argument) || value.isList());
            TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                        "Expected all tensors to be on the same device, but found ", device, " and ", tensor.device(),
                        " in ", schema.name());
        }
    }

    // Whether the host waits for this operation on a real device too.
    bool needs_values() const {
        const std::string &name = schema.name();
        if (name == "aten::index") return has_mask;
        return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
               name == "aten::_coalesce" || name.starts_with("aten::_to_sparse") || name.starts_with("aten::unique");
    }

    template <class Function> Stack map_arguments(Function function) const {
        Stack mapped;
        for (const IValue &argument : arguments) mapped.push_back(map_tensors(argument, function));
        return mapped;
    }

    // Calls a function with each tensor that is written, and its twin on the host.
    template <class Function> void for_each_written(const Stack &twins, Function function) const {
        for (size_t i = 0; i < arguments.size(); i++)
            if (is_written(schema.arguments()[i])) for_each_pair(arguments[i], twins[i], function);
    }

    // Returns the call's own results, given those on the host. `make` gives a new tensor on the device.
    template <class Function> Stack results_like(Stack results, Function make) const {
        for (size_t i = 0; i < results.size(); i++) {
            const c10::AliasInfo *alias = schema.returns()[i].alias_info();
            if (!alias) results[i] = map_tensors(results[i], make);
            for (size_t j = 0; alias && j < arguments.size(); j++)
                if (auto *other = schema.arguments()[j].alias_info(); other && *other == *alias)
                    results[i] = arguments[j];
        }
        return results;
    }

    // Returns nothing if the rehearsal fails, which may be the fault of the zeros, or gives a sparse tensor.
    std::optional<Stack> run_later() {
        Stack twins = map_arguments([](const Tensor &tensor) { return host_twin(tensor, tensor.is_cpu()); }), results;
        try {
            results = call_on_host(op, twins, seed);
        } catch (const std::exception &) {
            return std::nullopt;
        }
        for (const IValue &result : results)
            if (!std::ranges::all_of(tensors_in(result), is_dense)) return std::nullopt;
        for_each_written(twins, resize_to_match);
        results = results_like(results, [&](const Tensor &model) { return empty_like_on(device, model); });

        Blocks uses;
        auto view = [&](const Tensor &tensor) {
            return tensor.is_cpu() ? host_twin(tensor, true) : host_view(tensor, uses);
        };
        Stack inputs = map_arguments(view), outputs;
        for (size_t i = 0; i < results.size(); i++)
            outputs.push_back(schema.returns()[i].alias_info() ? IValue() : map_tensors(results[i], view));
        auto task = [op = op, seed = seed, inputs, outputs] {
            PlainDispatch plain;
            Stack found = call_on_host(op, inputs, seed);
            for (size_t i = 0; i < outputs.size(); i++)
                for_each_pair(outputs[i], found[i], [](const Tensor &to, const Tensor &from) { to.copy_(from); });
        };
        submit(current_stream(device.index()), {schema.name(), task, uses});
        return results;
    }

    Stack run_now() {
        finish(record(current_stream(device.index())));
        Stack twins =
            map_arguments([](const Tensor &t) { return is_dense(t) ? host_twin(t, true) : sparse_host_twin(t); });
        Stack results = call_on_host(op, twins, seed);
        for_each_written(twins, [](Tensor &tensor, const Tensor &twin) {
            if (!is_dense(tensor)) return sparse_overwrite(tensor, twin);
            resize_to_match(tensor, twin);
            copy(tensor, twin, true);
        });
        return results_like(results, [&](const Tensor &result) {
            if (!is_dense(result)) return sparse_upload(device, result);
            Tensor there = empty_like_on(device, result);
            return copy(there, result, true);
        });
    }

    const OperatorHandle &op;
    const c10::FunctionSchema &schema;
    Stack arguments;
    c10::Device device{c10::kCUDA, c10::DeviceIndex(current_device())};
    std::optional<uint64_t> seed;
    bool has_sparse = false, has_mask = false;
};

// Whether an operation reads no values, so that its CPU kernel can take the device's tensors as they are.
bool is_about_layout(const c10::FunctionSchema &schema) {
    const auto &returns = schema.returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
    return is_view || schema.name() == "aten::set_" || schema.name() == "aten::is_set_to";
}

std::optional<c10::Device> first_device(c10::ArrayRef<IValue> arguments) {
    for (const IValue &argument : arguments)
        if (argument.isDevice() && argument.toDevice().is_cuda()) return argument.toDevice();
    for (const IValue &argument : arguments)
        for (const Tensor &tensor : tensors_in(argument))
            if (tensor.is_cuda()) return tensor.device();
    return std::nullopt;
}

template <c10::DispatchKey HOST_KEY> void run(const OperatorHandle &op, Stack *stack) {
    const c10::FunctionSchema &schema = op.schema();
    c10::OptionalDeviceGuard guard(first_device(torch::jit::last(*stack, schema.arguments().size())));
    if (is_about_layout(schema) || (HOST_KEY != c10::DispatchKey::CPU && is_structural(schema.name())))
        return op.redispatchBoxed(c10::DispatchKeySet(HOST_KEY), stack);
    PlainDispatch plain;
    for (IValue &result : Call(op, torch::jit::pop(*stack, schema.arguments().size())).run())
        stack->push_back(std::move(result));
}

// A fallback would not do here, since it ranks below an operation's general kernel, which is for dense tensors.
template <c10::DispatchKey HOST_KEY> void register_sparse(torch::Library &library) {
    for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNamesForDispatchKey(HOST_KEY))
        if (name.getNamespace() == "aten")
            library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run<HOST_KEY>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&run<c10::DispatchKey::CPU>>());
}

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) { register_sparse<c10::DispatchKey::SparseCPU>(library); }
TORCH_LIBRARY_IMPL(aten, SparseCsrCUDA, library) { register_sparse<c10::DispatchKey::SparseCsrCPU>(library); }

// ---- For Python

extern "C" {
uint64_t sim_next_seed() { return next_seed; }
void sim_set_next_seed(uint64_t seed) { next_seed = seed; }
}

}  // namespace sim
