// Device memory and pinned memory, under the rules of PyTorch's caching allocators.
//
// A freed block is taken to be handed out again by its stream's next allocation, or at once if it is pinned. From then
// on it is valid only for the tasks that come before that allocation, or before its release on a stream that was given
// to record_stream.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

#include "runtime.h"

namespace sim {
namespace {

constexpr size_t GRANULE = 512;            // PyTorch aligns and counts in these
constexpr size_t SPOIL_LIMIT = 256 << 20;  // larger blocks are left untouched, so that they cost no real memory

auto &blocks = *new std::map<const void *, std::weak_ptr<Block>>;
Usage usages[DEVICES + 1];

size_t rounded(size_t size) { return (size + GRANULE - 1) / GRANULE * GRANULE; }

// Makes every float NaN, and every integer -1.
void spoil(const Block &block) {
    if (block.size <= SPOIL_LIMIT) std::memset(block.data, 0xFF, block.size);
}

// Keeps a freed block valid for a stream's tasks so far, and for those that they come after.
void protect(const std::shared_ptr<Block> &block, Stream *stream) {
    merge(block->valid_for, stream->clock);
    if (!stream->queue.empty()) stream->queue.back().keeps.push_back(block);
}

void recycle(Stream *stream) {
    for (auto &block : std::exchange(stream->freed, {})) {
        protect(block, stream);
        block->is_recycled = !block->is_in_graph;
    }
}

}  // namespace

Block::~Block() {
    auto held = lock();
    blocks.erase(data);
    std::free(data);
}

void *allocate(size_t size, int device) {
    if (!size) return nullptr;
    auto held = lock();
    auto *data = static_cast<char *>(std::aligned_alloc(GRANULE, rounded(size)));
    if (!data) throw std::bad_alloc();
    auto block = std::make_shared<Block>(data, size, device);
    blocks[data] = block->self = block;
    spoil(*block);
    Usage &bytes = usages[device];
    bytes.peak = std::max(bytes.peak, bytes.current += rounded(size));
    if (device == HOST) return data;

    Stream *stream = block->stream = current_stream(device);
    if (stream->capture) {
        block->is_in_graph = true;
        stream->capture->pool.push_back(block);
        return data;
    }
    recycle(stream);
    // The stream's earlier tasks may still write to a block that has been handed out again.
    if (!stream->queue.empty()) submit(stream, {"an allocation", [block] { spoil(*block); }, {}});
    return data;
}

void release(void *data) {
    auto held = lock();
    auto block = block_at(data);
    if (!block) return;
    usages[block->device].current -= rounded(block->size);
    for (Stream *stream : block->other_streams) protect(block, stream);
    if (block->stream) block->stream->freed.push_back(block);
    else block->is_recycled = true;
    block->self.reset();
}

void record_stream(const void *address, Stream *stream) {
    auto held = lock();
    if (auto block = block_at(address)) block->other_streams.insert(stream);
}

std::shared_ptr<Block> block_at(const void *address) {
    auto held = lock();
    auto after = blocks.upper_bound(address);
    auto block = after == blocks.begin() ? nullptr : std::prev(after)->second.lock();
    return block && address < block->data + block->size ? block : nullptr;
}

Usage &usage(int device) { return usages[device]; }

// ---- For Python

extern "C" {
int64_t sim_pinned_bytes() { return usages[HOST].current; }
int64_t sim_peak_pinned_bytes() { return usages[HOST].peak; }
void sim_reset_pinned_peak() { usages[HOST].peak = usages[HOST].current; }
}

}  // namespace sim
