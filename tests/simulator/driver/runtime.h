// The simulated devices: their streams, events, graphs and memory. Nothing here knows PyTorch or Triton.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace sim {

constexpr int DEVICES = 2;
constexpr int HOST = DEVICES;  // in place of a device's index, for pinned memory

// One lock guards everything. Whoever holds it must not need Python's.
using Lock = std::unique_lock<std::recursive_mutex>;
Lock lock();

struct Block;
struct Stream;
using Blocks = std::vector<std::shared_ptr<Block>>;
using Clock = std::map<Stream *, uint64_t>;  // for each stream, a count of its tasks

// ---- streams.cpp

struct Task {
    std::string name;
    std::function<void()> run;
    Blocks uses;        // these must not have been freed too early
    Blocks keeps = {};  // these were freed, and are released once the task has run
};

struct Graph {
    std::vector<Task> tasks;
    Blocks pool;
};

struct Stream {
    int device;
    int64_t id;  // also its handle; 0 for a default stream
    std::deque<Task> queue = {};
    uint64_t submitted = 0, done = 0;
    uint64_t last_use = 0;     // orders the streams by their latest submission
    int polls = 0;             // queries in a row that found it busy
    Clock clock = {};          // the tasks that its next one comes after
    Graph *capture = nullptr;  // takes the tasks in place of the queue
    Blocks freed = {};         // since its last allocation
};

struct Event {
    Stream *stream = nullptr;
    Clock clock;
    Graph *capture = nullptr;
};

int &current_device();
Stream *&current_stream(int device = current_device());
Stream *find_stream(int device, int64_t id);
Stream *new_stream(int device);

void merge(Clock &clock, const Clock &other);
void submit(Stream *stream, Task task);
Event record(Stream *stream);
void wait(Stream *stream, const Event &event);
bool query(const Event &event);

// These run the tasks that they must, and no others. Then they throw the first error that any task has had.
void finish(const Event &event);
void finish_device(int device);

// Counts a wait of the host, or throws if none is allowed now.
void note_wait(const std::string &cause);

// Returns whether the running task may still use a block.
bool is_usable(const Block &block);

// ---- memory.cpp

struct Block {
    char *data;
    size_t size;
    int device;
    Stream *stream = nullptr;          // that allocated it, unless it is pinned
    std::set<Stream *> other_streams;  // given to record_stream
    bool is_in_graph = false, is_recycled = false;
    Clock valid_for;              // the tasks that may use it once it is recycled
    std::shared_ptr<Block> self;  // until it is freed
    ~Block();
};

struct Usage {
    int64_t current, peak;
};

void *allocate(size_t size, int device);
void release(void *data);
void record_stream(const void *address, Stream *stream);
std::shared_ptr<Block> block_at(const void *address);
Usage &usage(int device);

}  // namespace sim
