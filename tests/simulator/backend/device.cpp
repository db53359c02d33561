// Devices, streams, events and allocators, behind the interfaces that PyTorch has for every accelerator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"

namespace sim {
namespace {

using c10::Device, c10::DeviceIndex, c10::kCUDA;

int index_of(DeviceIndex index) {
    TORCH_CHECK(index < DEVICES, "CUDA error: invalid device ordinal");
    return index < 0 ? current_device() : index;
}

Stream *unwrap(const c10::Stream &stream) { return find_stream(index_of(stream.device_index()), stream.id()); }
c10::Stream wrap(Stream *stream) { return c10::Stream(c10::Stream::UNSAFE, Device(kCUDA, stream->device), stream->id); }

struct TimedEvent : Event {
    using Time = std::chrono::steady_clock;
    std::shared_ptr<Time::time_point> reached = std::make_shared<Time::time_point>();
};

TimedEvent &event_at(void *handle) { return *static_cast<TimedEvent *>(handle); }

struct Guard : c10::impl::DeviceGuardImplInterface {
    c10::DeviceType type() const override { return kCUDA; }
    DeviceIndex deviceCount() const noexcept override { return DEVICES; }
    Device getDevice() const override { return Device(kCUDA, current_device()); }
    void setDevice(Device device) const override { current_device() = index_of(device.index()); }
    void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
    Device exchangeDevice(Device device) const override {
        return Device(kCUDA, std::exchange(current_device(), index_of(device.index())));
    }
    void synchronizeDevice(DeviceIndex index) const override { finish_device(index_of(index)); }

    c10::Stream getStream(Device device) const override { return wrap(current_stream(index_of(device.index()))); }
    c10::Stream getDefaultStream(Device device) const override {
        return wrap(find_stream(index_of(device.index()), 0));
    }
    c10::Stream getNewStream(Device device, int) const override { return wrap(new_stream(index_of(device.index()))); }
    c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
    c10::Stream exchangeStream(c10::Stream stream) const override {
        return wrap(std::exchange(current_stream(unwrap(stream)->device), unwrap(stream)));
    }
    bool isStreamCapturing(const c10::Stream &stream) const override { return unwrap(stream)->capture; }
    bool queryStream(const c10::Stream &stream) const override { return query(sim::record(unwrap(stream))); }
    void synchronizeStream(const c10::Stream &stream) const override {
        note_wait("a stream's synchronize()");
        finish(sim::record(unwrap(stream)));
    }
    void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
        record_stream(data.get(), unwrap(stream));
    }

    void record(void **handle, const c10::Stream &stream, DeviceIndex index, c10::EventFlag flag) const override {
        TORCH_CHECK(index < 0 || index == stream.device_index(), "The event is of another device than the stream");
        TimedEvent &event = event_at(*handle ? *handle : *handle = new TimedEvent);
        if (flag == c10::EventFlag::BACKEND_DEFAULT)  // enable_timing
            submit(unwrap(stream), {"an event", [reached = event.reached] { *reached = TimedEvent::Time::now(); }, {}});
        static_cast<Event &>(event) = sim::record(unwrap(stream));
    }
    void block(void *handle, const c10::Stream &stream) const override {
        if (handle) wait(unwrap(stream), event_at(handle));
    }
    bool queryEvent(void *handle) const override { return !handle || query(event_at(handle)); }
    void synchronizeEvent(void *handle) const override {
        if (handle) finish(event_at(handle));
    }
    double elapsedTime(void *start, void *end, DeviceIndex) const override {
        return std::chrono::duration<double, std::milli>(*event_at(end).reached - *event_at(start).reached).count();
    }
    void destroyEvent(void *handle, DeviceIndex) const noexcept override { delete static_cast<TimedEvent *>(handle); }
};

struct DeviceAllocator : c10::DeviceAllocator {
    c10::DataPtr allocate(size_t size) override {
        void *data = sim::allocate(size, current_device());
        return {data, data, release, Device(kCUDA, current_device())};
    }
    void copy_data(void *to, const void *from, size_t size) const override {
        Blocks uses{block_at(to), block_at(from)};
        if (size) submit(current_stream(), {"a copy", [=] { std::memcpy(to, from, size); }, uses});
    }
    void recordStream(const c10::DataPtr &data, c10::Stream stream) override {
        record_stream(data.get(), unwrap(stream));
    }
    c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
        c10::CachingDeviceAllocator::DeviceStats stats;
        stats.allocated_bytes[0].current = usage(index_of(index)).current;
        stats.allocated_bytes[0].peak = usage(index_of(index)).peak;
        stats.reserved_bytes = stats.active_bytes = stats.allocated_bytes;
        return stats;
    }
    void resetPeakStats(DeviceIndex index) override { usage(index_of(index)).peak = usage(index_of(index)).current; }
    void resetAccumulatedStats(DeviceIndex) override {}
    void emptyCache(c10::MempoolId_t) override {}
    bool initialized() override { return true; }
};

struct PinnedAllocator : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        void *data = sim::allocate(size, HOST);
        return {data, data, release, Device(c10::kCPU)};
    }
    void copy_data(void *to, const void *from, size_t size) const override { std::memcpy(to, from, size); }
};

auto *pinned_allocator = new PinnedAllocator;

}  // namespace

c10::Allocator *device_allocator() {
    static auto *allocator = new DeviceAllocator;
    return allocator;
}

bool is_pinned(const void *address) {
    auto block = block_at(address);
    return block && block->device == HOST;
}

void wait_for(c10::Device device, const std::string &cause) {
    note_wait(cause);
    finish(record(current_stream(device.index())));
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard)
REGISTER_ALLOCATOR(c10::kCUDA, device_allocator())

}  // namespace sim

namespace at {

struct CUDAHooks : CUDAHooksInterface {  // PyTorch looks it up by this name
    explicit CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool hasCUDA() const override { return true; }
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    int getNumGPUs() const override { return sim::DEVICES; }
    DeviceIndex deviceCount() const override { return sim::DEVICES; }
    DeviceIndex getCurrentDevice() const override { return sim::current_device(); }
    bool isPinnedPtr(const void *address) const override { return sim::is_pinned(address); }
    Allocator *getPinnedMemoryAllocator() const override { return sim::pinned_allocator; }
    Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace c10d {

struct NoTimer : Timer {  // DistributedDataParallel needs one for its statistics
    explicit NoTimer(c10::Device) {}
    std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)

}  // namespace c10d
