// An interpreter of PTX, in the form that assembler.py gives it. An instruction runs on a whole warp at a time.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <istream>
#include <stdexcept>

#include "runtime.h"

namespace sim {

constexpr int WARP_SIZE = 32;
using Lanes = uint32_t;  // a bit for each thread of a warp
using Register = std::array<uint64_t, WARP_SIZE>;

template <class Function> void for_each(Lanes lanes, Function function) {
    for (; lanes; lanes &= lanes - 1) function(std::countr_zero(lanes));
}

// ---- accesses.cpp

// The memory that a launch can reach. A bad access throws.
class Memory {
public:
    Memory(int device, size_t shared_size) : device(device), shared(shared_size), history(shared_size) {}
    void *global(uint64_t address, size_t size);
    void load_shared(int warp, uint64_t address, void *value, size_t size);
    void store_shared(int warp, uint64_t address, const void *value, size_t size);
    void begin_block();
    void pass_barrier();

private:
    struct Accesses {  // to one byte since the last barrier, with a bit for each warp
        uint32_t readers, writers;
    };
    void check_shared(uint64_t address, size_t size) const;

    int device;
    std::shared_ptr<Block> last_block;
    std::vector<char> shared;
    std::vector<Accesses> history;
};

// ---- instructions.cpp

// An instruction's operands in one warp, in PTX's order. An address is two of them: a base and an offset.
struct Operands {
    Register *registers;
    const std::vector<int> &indices;
    Lanes lanes;
    int warp;
    Memory &memory;
    Register &operator[](size_t position) const { return registers[indices[position]]; }
    int size() const { return indices.size(); }
};

using Effect = std::function<void(const Operands &)>;

// Returns what an opcode such as "add.rn.f32" does. Throws for one that is not known.
Effect decode(const std::string &opcode);

// ---- kernel.cpp

struct Instruction {
    enum Kind { PLAIN, BRANCH, EXIT, COLLECTIVE, BARRIER } kind;  // the last two need all of a warp's threads
    int guard;                                                    // a predicate's register, or -1
    bool guard_value;
    std::vector<int> operands;
    Effect effect;
};

struct Kernel {
    explicit Kernel(std::istream &text);
    void run(int device, int blocks, int threads, size_t shared_size, const std::vector<uint64_t> &arguments) const;

    std::string name;
    int register_count;
    std::vector<int> parameter_sizes;
    std::vector<std::pair<int, uint64_t>> constants;
    std::vector<Instruction> code;
};

}  // namespace sim
