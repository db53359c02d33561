// Streams that run a task as late as CUDA allows: when the host waits for it, or for a task that comes after it.
#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime.h"

namespace sim {
namespace {

constexpr size_t QUEUE_LIMIT = 4096;  // a real queue is bounded too
constexpr int POLL_LIMIT = 100;       // so that a loop around query() ends

// These are never destroyed, since tensors are still freed while the process exits.
auto &streams = *new std::deque<Stream>{{0, 0}, {1, 0}};
auto &first_error = *new std::string;

Stream *running;
uint64_t submissions;
int64_t waits;
bool are_waits_errors;

std::string first_line(const std::string &text) { return text.substr(0, text.find('\n')); }

void run_until(Stream *stream, uint64_t count) {
    while (stream->done < count) {
        Task task = std::move(stream->queue.front());
        stream->queue.pop_front();
        Stream *outer = std::exchange(running, stream);
        try {
            for (auto &block : task.uses)
                if (!is_usable(*block)) throw std::runtime_error("it uses memory that was freed too early");
            task.run();
        } catch (const std::exception &error) {
            if (first_error.empty()) first_error = "CUDA error in " + task.name + ": " + first_line(error.what());
        }
        running = outer;
        stream->done++;
        stream->polls = 0;
    }
}

void throw_first_error() {
    if (!first_error.empty()) throw std::runtime_error(std::exchange(first_error, ""));
}

void refuse_if(bool is_capturing) {
    if (is_capturing) throw std::runtime_error("CUDA error: operation not permitted when stream is capturing");
}

bool is_any_capturing() {
    return std::ranges::any_of(streams, [](const Stream &stream) { return stream.capture; });
}

}  // namespace

Lock lock() {
    static auto &mutex = *new std::recursive_mutex;
    return Lock(mutex);
}

int &current_device() {
    thread_local int device = 0;
    return device;
}

Stream *&current_stream(int device) {
    thread_local Stream *current[DEVICES] = {find_stream(0, 0), find_stream(1, 0)};
    return current[device];
}

Stream *find_stream(int device, int64_t id) {
    auto held = lock();
    return &streams.at(id ? id : device);
}

Stream *new_stream(int device) {
    auto held = lock();
    return &streams.emplace_back(Stream{device, int64_t(streams.size())});
}

void merge(Clock &clock, const Clock &other) {
    for (auto [stream, tasks] : other) clock[stream] = std::max(clock[stream], tasks);
}

void submit(Stream *stream, Task task) {
    auto held = lock();
    if (stream->capture) return stream->capture->tasks.push_back(std::move(task));
    stream->queue.push_back(std::move(task));
    stream->clock[stream] = ++stream->submitted;
    stream->last_use = ++submissions;
    if (stream->queue.size() > QUEUE_LIMIT) run_until(stream, stream->done + 1);
}

Event record(Stream *stream) {
    auto held = lock();
    stream->clock[stream] = stream->submitted;
    return {stream, stream->clock, stream->capture};
}

void wait(Stream *stream, const Event &event) {
    auto held = lock();
    if (event.capture) {  // a stream that waits for a captured event joins the capture
        if (event.stream->capture == event.capture) stream->capture = event.capture;
        return;
    }
    Stream *other = event.stream;
    uint64_t count = event.clock.at(other);
    if (other == stream || other->done >= count) return;
    submit(stream, {"a wait", [=] { run_until(other, count); }, {}});
    merge(stream->clock, event.clock);
}

bool query(const Event &event) {
    auto held = lock();
    refuse_if(event.capture);
    uint64_t count = event.clock.at(event.stream);
    if (event.stream->done < count && ++event.stream->polls > POLL_LIMIT) finish(event);
    return event.stream->done >= count;
}

void finish(const Event &event) {
    auto held = lock();
    refuse_if(event.capture);
    run_until(event.stream, event.clock.at(event.stream));
    throw_first_error();
}

void finish_device(int device) {
    auto held = lock();
    refuse_if(is_any_capturing());
    std::vector<Stream *> busy;
    for (Stream &stream : streams)
        if (stream.device == device && !stream.queue.empty()) busy.push_back(&stream);
    // The latest goes first, so that a consumer that has not waited overtakes its producer.
    std::ranges::sort(busy, std::greater(), &Stream::last_use);
    for (Stream *stream : busy) run_until(stream, stream->submitted);
    throw_first_error();
}

void note_wait(const std::string &cause) {
    auto held = lock();
    waits++;
    if (are_waits_errors) throw std::runtime_error("called a synchronizing CUDA operation: " + cause);
}

bool is_usable(const Block &block) {
    if (!block.is_recycled) return true;
    auto covered = block.valid_for.find(running);
    return covered != block.valid_for.end() && running->done < covered->second;
}

// ---- For Python

extern "C" {

int64_t sim_waits() { return waits; }
bool sim_are_waits_errors() { return are_waits_errors; }
void sim_make_waits_errors(bool value) { are_waits_errors = value; }
int sim_current_device() { return current_device(); }
int64_t sim_current_stream(int device) { return current_stream(device)->id; }
bool sim_is_capturing() { return current_stream()->capture; }
void sim_submit_nothing() {
    submit(current_stream(), {"a sleep", [] {}, {}});
}

// Runs the current stream's tasks, as another device may need. An error is left for the next wait of the host.
void sim_advance(int device) {
    auto held = lock();
    run_until(current_stream(device), current_stream(device)->submitted);
}

Graph *sim_begin_capture() {
    auto held = lock();
    return current_stream()->capture = new Graph;
}

void sim_end_capture(Graph *graph) {
    auto held = lock();
    for (Stream &stream : streams)
        if (stream.capture == graph) stream.capture = nullptr;
}

void sim_replay(Graph *graph) {
    auto held = lock();
    for (const Task &task : graph->tasks) submit(current_stream(), task);
    submit(current_stream(), {"the end of a graph", [] {}, {}, graph->pool});
}

void sim_destroy_graph(Graph *graph) {
    auto held = lock();
    delete graph;
}
}

}  // namespace sim
