// Checks each access of a kernel: global memory for bounds, alignment, device and lifetime, and shared memory for
// races.
#include <cstring>

#include "kernel.h"

namespace sim {
namespace {

[[noreturn]] void fail(const std::string &problem, uint64_t address, size_t size) {
    throw std::runtime_error(problem + " (" + std::to_string(size) + " bytes at " + std::to_string(address) + ")");
}

}  // namespace

void *Memory::global(uint64_t address, size_t size) {
    auto *data = reinterpret_cast<char *>(address);
    auto is_inside = [&](const auto &block) {
        return block && data >= block->data && data + size <= block->data + block->size;
    };
    if (address % size) fail("misaligned address", address, size);
    if (is_inside(last_block)) return data;
    last_block = block_at(data);
    if (!is_inside(last_block)) fail("an illegal memory access", address, size);
    if (last_block->device != device && last_block->device != HOST) fail("another device's memory", address, size);
    if (!is_usable(*last_block)) fail("it uses memory that was freed too early", address, size);
    return data;
}

void Memory::check_shared(uint64_t address, size_t size) const {
    if (address % size || address + size > shared.size()) fail("an illegal access to shared memory", address, size);
}

void Memory::load_shared(int warp, uint64_t address, void *value, size_t size) {
    check_shared(address, size);
    for (size_t at = address; at < address + size; at++) {
        // A warp that has stored the same value itself reads the same, whichever store comes last.
        if (history[at].writers && !(history[at].writers >> warp & 1))
            fail("a race in shared memory: a read of what another warp writes", address, size);
        history[at].readers |= 1u << warp;
    }
    std::memcpy(value, &shared[address], size);
}

void Memory::store_shared(int warp, uint64_t address, const void *value, size_t size) {
    check_shared(address, size);
    uint32_t others = ~(1u << warp);
    for (size_t at = address; at < address + size; at++) {
        auto &[readers, writers] = history[at];
        // Triton lets several warps store one value.
        bool repeats = writers && shared[at] == static_cast<const char *>(value)[at - address];
        if ((readers | writers) & others && !repeats)
            fail("a race in shared memory: a write to what another warp uses", address, size);
        writers |= 1u << warp;
    }
    std::memcpy(&shared[address], value, size);
}

void Memory::begin_block() {
    std::ranges::fill(shared, '\xFF');
    pass_barrier();
}

void Memory::pass_barrier() { std::ranges::fill(history, Accesses{}); }

}  // namespace sim
